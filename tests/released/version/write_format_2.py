"""Writes `format-2.safetensors` and its expected lists. Run it with release 0.2.0 on the path."""

import gzip
import json
import random
from pathlib import Path

import msgspec

from nextclick import Recommender
from nextclick.versions.version import Version
from nextclick_streams.events import Context, History

DIRECTORY, START, MINUTE = Path(__file__).parent, 1_700_000_000_000, 60_000
ITEMS = {
    f"i{n}": {"category": f"c{n % 6}", "brand": f"b{n % 7}", "title": f"w{n % 5} x{n % 11} y{n % 13}"}
    for n in range(130)
}
rng, clicks = random.Random(0), []
for session in range(700):
    visitor, now = rng.randrange(250), START + 45 * session * MINUTE
    item = (visitor + rng.randrange(4)) % 120
    for _ in range(rng.randint(2, 6)):
        for event_type in ("view", "cart", "purchase")[: rng.choices((1, 2, 3), (7, 1, 2))[0]]:
            now += rng.randint(2_000, 90_000)
            clicks.append(
                {"visitor_id": f"v{visitor}", "item_id": f"i{item}", "timestamp": now, "type": event_type}
            )
        item = (item + rng.choice((0, 1, 1, 6, 7, 30))) % 120

recommender = Recommender(device="cpu", set=["model.dimensions=16", "model.negatives=128"])
recommender.upsert_items([{"item_id": item} | attributes for item, attributes in ITEMS.items()])
recommender.observe(clicks)
recommender.close_sessions()
data, catalog = recommender._pipeline.version.to_bytes(), recommender._pipeline.catalog
version = Version.from_bytes(data, recommender.settings)
version.follow(catalog)
history = History(("i8", "i9", "i15", "i9"), bytes([0, 2, 0, 0]), (now - 10**8,) * 2 + (now - 10**7,) * 2)
sessions = [
    Context(items=("i3",), now=now),
    Context(items=("i125", "unlisted"), now=now),
    Context(
        items=("i40", "i41", "i41", "i47"),
        types=bytes([0, 0, 1, 0]),
        times=tuple(range(now, now + 200_000, 50_000)),
        now=now,
    ),
    Context(items=("i10", "i16"), history=history, now=now),
    Context(history=history, now=now),
    Context(now=now),
]
cases = []
for kind, goal in [
    *((kind, "view") for kind in ("next", "similar", "together", "bestsellers", "trending")),
    ("next", "purchase"),
]:
    for context in sessions:
        ids, _, scores, reasons = (
            column[0].tolist() for column in version.rank([context], 10, catalog, kind=kind, goal=goal)
        )
        cases.append(
            {
                "context": msgspec.to_builtins(context),
                "kind": kind,
                "goal": goal,
                "ids": ids,
                "scores": [round(score, 5) for score in scores],
                "reasons": reasons,
            }
        )
(DIRECTORY / "format-2.safetensors.gz").write_bytes(gzip.compress(data, mtime=0))
(DIRECTORY / "format-2.json").write_text(json.dumps({"items": ITEMS, "cases": cases}) + "\n")
