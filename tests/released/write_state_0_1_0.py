"""Writes state-0.1.0.zip and state-0.1.0.json. Run it with the sources of commit 31772fb on PYTHONPATH."""

import json
import shutil
import tempfile
from pathlib import Path

import msgspec
from nextclick.journal import Record

from nextclick import Recommender
from nextclick.state import StateFolder
from nextclick_streams.events import CatalogEntry, Click

START, MINUTE = 1_700_000_000_000, 60_000
HERE = Path(__file__).parent

recommender = Recommender(
    rules={"blocked": ["i7"]}, set=["model.dimensions=8", "model.remembered_clicks=4000"]
)
recommender.upsert_items({"item_id": f"i{n}", "category": f"c{n % 5}", "price": n} for n in range(30))
recommender.upsert_items(
    [{"item_id": f"i{n}", "available": False} for n in (8, 9)] + [{"item_id": "i10", "deleted": True}]
)
with tempfile.TemporaryDirectory() as directory:
    for half in range(2):
        for n in range(150 * half, 150 * (half + 1)):
            walk = enumerate([n % 25, n % 25 + 1, n % 25 + 2, n % 25])
            recommender.observe(Click(f"i{item}", START + n * MINUTE + step, f"v{n}") for step, item in walk)
        if not half:
            recommender.save(directory)
    now = START + 300 * MINUTE
    recommender.observe([Click("i3", now, "qZx7Kw2Rv9Jd", "Hb4Yt8Lm3Nc6", "e1", "purchase")])
    recommender.save(directory)
    with StateFolder(directory) as opened:
        opened.lock()
        opened.journal.append(
            1, Record([Click("i4", now + 1, "qZx7Kw2Rv9Jd", "Hb4Yt8Lm3Nc6")], [CatalogEntry("i9")])
        )
    loaded = Recommender.load(directory)
    expected = {
        "patterns": [[each.edges, each.support] for each in loaded.patterns("category", compact_only=False)],
        "best": {f"i{n}": loaded.recommend([f"i{n}"], 1)[0].item_id for n in range(11, 25)},
        "clicks": loaded._pipeline.monitor.summary()["clicks"],
    }
    (HERE / "state-0.1.0.json").write_text(json.dumps(msgspec.to_builtins(expected)) + "\n")
    for log in Path(directory, "store").glob("LOG*"):
        log.unlink()
    shutil.make_archive(str(HERE / "state-0.1.0"), "zip", directory)
