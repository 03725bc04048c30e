"""A small deterministic data set, and helpers to inspect a state directory and start a server."""

import itertools
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from nextclick import Recommender
from nextclick_miner.storage.store import PatternStore

START = 1_700_000_000_000
MINUTE, DAY = 60_000, 86_400_000
CATEGORIES = ("shoes", "socks", "hats")
# Item n of i0..i29 has category n % 3, brand n % 2 and price 10 * n.
ITEMS = [
    {
        "item_id": f"i{n}",
        "attributes": {"category": CATEGORIES[n % 3], "brand": ("acme", "zenith")[n % 2], "price": 10 * n},
    }
    for n in range(30)
]


def make_clicks(visitor, items, at=START, **fields):
    return [
        {"visitor_id": visitor, "item_id": item, "timestamp": at + 1000 * n, **fields}
        for n, item in enumerate(items)
    ]


def make_click_history(sessions=60):
    """Return the clicks of `sessions` sessions over i0..i19, each starting at i0 or i1. i20..i29 get no clicks."""
    walks = ([f"i{n % 2}", *(f"i{(n + step) % 20}" for step in range(3))] for n in range(sessions))
    return list(
        itertools.chain(*(make_clicks(f"v{n}", walk, START + n * MINUTE) for n, walk in enumerate(walks)))
    )


def train_recommender(model="neighbours", **settings):
    recommender = Recommender(model=model, **settings)
    recommender.upsert_items(ITEMS)
    recommender.observe(make_click_history())
    recommender.close_sessions()
    return recommender


def get_item_ids(items):
    return [item["item_id"] if isinstance(item, dict) else item.item_id for item in items]


def get_item_numbers(items):
    return [int(item_id[1:]) for item_id in get_item_ids(items)]


def is_text_stored(directory, text):
    """Return whether `text` occurs in any file under `directory`, or in a decompressed blob of its store."""
    store = PatternStore(directory / "store", read_only=True)
    contents = [blob for _, blob in store.iter_blobs("")]
    store.close()
    for path in directory.rglob("*"):
        # A running server deletes files. Closing SQLite's index file would release this process's locks on it.
        with suppress(FileNotFoundError, IsADirectoryError):
            contents += [] if path.name.endswith("-shm") else [path.read_bytes()]
    return any((text.encode() if isinstance(text, str) else text) in content for content in contents)


def wait_until(condition, timeout_seconds=120):
    """Return the first truthy result of `condition`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


@contextmanager
def start_server_process(state, *options):
    command = [sys.executable, "-m", "nextclick", "serve", "--state", state, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()
