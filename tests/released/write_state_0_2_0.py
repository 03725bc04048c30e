"""Writes state-0.2.0.zip and state-0.2.0.json. Run it with the sources of commit 7e35621 on PYTHONPATH."""

import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import msgspec

from nextclick import Recommender

START, MINUTE = 1_700_000_000_000, 60_000
NOW = START + 700 * MINUTE
HERE = Path(__file__).parent
CONFIG = """
[model]
dimensions = 8
remembered_clicks = 4000
[rules]
blocked = ["i7"]
[placements.product]
k = 5
rules = { without = { brand = "b2" } }
[variants.b]
share = 0.5
model = "neighbours"
"""
REQUESTS = [
    {},
    *({"items": [f"i{n}"]} for n in range(11, 40, 2)),
    *({"items": [f"i{n}", f"i{n + 2}", f"i{n + 1}"]} for n in range(11, 35, 4)),
    *({"visitor_id": f"v{n}"} for n in range(8)),
    {"visitor_id": "qZx7Kw2Rv9Jd"},
    {"items": ["i12"], "placement": "product"},
    {"kind": "bestsellers"},
]


def run_cli(*arguments):
    subprocess.run([sys.executable, "-m", "nextclick", *map(str, arguments)], check=True)


def write_clicks(path, session_numbers):
    with path.open("w") as file:
        for n in session_numbers:
            rng = random.Random(n)
            item, length = int(40 * rng.random() ** 1.5), rng.randint(2, 7)
            for step in range(length):
                click = {
                    "visitor_id": f"v{n % 200}",
                    "item_id": f"i{item}",
                    "timestamp": START + n * MINUTE + step * 5000,
                }
                if step == length - 1 and n % 5 == 0:
                    click |= {"type": "purchase", "revenue": 10 + item}
                print(json.dumps(click), file=file)
                item = (item + rng.choice([1, 1, 2, 5, 39])) % 40


def get_item_ids(items):
    return [item["item_id"] for item in msgspec.to_builtins(list(items))]


with tempfile.TemporaryDirectory() as temporary_directory:
    config, items, clicks, state = (
        Path(temporary_directory, name) for name in ("shop.toml", "items.jsonl", "clicks.jsonl", "state")
    )
    config.write_text(CONFIG)
    entries = (
        {"item_id": f"i{n}", "category": f"c{n % 5}", "brand": f"b{n % 3}", "price": 10 + n}
        | {"available": n not in (8, 9)}
        for n in range(40)
    )
    items.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    for session_numbers in (range(500), range(540, 650)):
        write_clicks(clicks, session_numbers)
        run_cli("replay", clicks, "--items", items, "--config", config, "--state", state)
    run_cli("models", "rollback", "--state", state)

    command = [sys.executable, "-m", "nextclick", "serve", "--state", state, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        url = re.search(r"http://\S+", server.stdout.readline())[0]
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
            visitor = {"visitor_id": "qZx7Kw2Rv9Jd", "session_id": "Hb4Yt8Lm3Nc6", "user_id": "Ud8Jm2Xe5Tq"}
            journaled = [
                visitor | {"item_id": "i4", "timestamp": NOW, "event_id": "e1"},
                visitor | {"item_id": "i3", "timestamp": NOW + 1000, "type": "purchase", "revenue": 13},
            ]
            client.post("/clicks", json=journaled).raise_for_status()
            changes = [{"item_id": "i9", "available": True}, {"item_id": "i10", "deleted": True}]
            client.post("/catalog", json=changes).raise_for_status()
            served = [client.post("/recommendations", json=request).json() for request in REQUESTS]
        server.kill()

    loaded = Recommender.load(state)
    expected = {
        "requests": REQUESTS,
        "served": [[each["model"], each.get("variant"), get_item_ids(each["items"])] for each in served],
        "loaded": [get_item_ids(loaded.recommend(**request)) for request in REQUESTS],
        "patterns": [[each.edges, each.support] for each in loaded.patterns("category", compact_only=False)],
        "clicks": loaded._pipeline.monitor.summary()["clicks"],
        "results": loaded.results(),
    }
    (HERE / "state-0.2.0.json").write_text(json.dumps(msgspec.to_builtins(expected)) + "\n")
    for log in (state / "store").glob("LOG*"):
        log.unlink()
    shutil.make_archive(str(HERE / "state-0.2.0"), "zip", state)
