"""What a GPU's spare capacity adds to accuracy: a model learns a dataset online, on one device or the other.

    python -m benchmarks.gpu_accuracy export diginetica FILE.npz
    PYTHONPATH=online_model python -m benchmarks.gpu_accuracy run FILE.npz --device cuda [--model cspm]

`run` needs only torch, numpy and numba. Each batch of sessions is ranked before it is learned, without patterns.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks.common import DATA, format_number, print_row
from nextclick_online_model.arrays import compute_offsets
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.registry import create_model
from nextclick_online_model.settings import ModelSettings

K = 20
# The batch size of a replay.
BATCH_TARGETS = 1600
SCORED_FRACTION = 0.1


def export_dataset(name: str, path: Path) -> None:
    """Write the training sessions of `name` to `path`, sorted by end time, with items indexed by first occurrence."""
    import polars as pl

    clicks = pl.read_parquet(DATA / name / "clicks.parquet").filter(split="train")
    clicks = clicks.sort(pl.col("timestamp").max().over("session_id"), "session_id", maintain_order=True)
    items = clicks.select(pl.col("item_id").unique(maintain_order=True)).with_row_index("number")
    codes = np.zeros((len(items), 0), np.int32)
    if (catalog_path := DATA / name / "items.parquet").exists():
        catalog = items.join(pl.read_parquet(catalog_path), "item_id", "left", maintain_order="left")
        ranks = pl.exclude("number", "item_id").rank("dense").cast(pl.Int32) - 1
        codes = catalog.select(ranks.fill_null(-1)).to_numpy()
    value_offsets = compute_offsets(codes.max(0) + 1)[:-1]
    np.savez_compressed(
        path,
        items=clicks.join(items, "item_id", maintain_order="left")["number"].cast(pl.Int32),
        lengths=clicks["session_id"].rle().struct.field("len").cast(pl.Int64),
        times=clicks["timestamp"].dt.epoch("ms"),
        values=np.ascontiguousarray(np.where(codes < 0, -1, codes + value_offsets), np.int32),
    )


def measure_accuracy(path: Path, settings: ModelSettings, seed: int) -> list[str]:
    stored = dict(np.load(path))
    sessions = Sessions(stored["items"], compute_offsets(stored["lengths"]), times=stored["times"])
    learned, scored = sessions.split_by_fraction(1 - SCORED_FRACTION)
    model, values, item_count, ranks = create_model(settings, seed), stored["values"], 0, []
    item_metadata, started = ItemMetadata(values[:0]), time.perf_counter()
    for part in (learned, scored):
        for batch in part.iter_batches(BATCH_TARGETS):
            if part is scored:
                queries, targets = Queries.from_windows(batch.split_windows(), values)
                ranks.append(
                    model.rank_items(queries, item_metadata, K, np.ones(item_count, np.bool_)).find_ranks(
                        targets
                    )
                )
            item_count = max(item_count, int(batch.items.max()) + 1)
            item_metadata = ItemMetadata(values[:item_count], int(values.max(initial=-1)) + 1)
            model.learn_sessions(batch, item_metadata)
    model.wait_for_training()
    seconds, found = time.perf_counter() - started, np.concatenate(ranks)
    hit_rate, mrr = 100 * (found > 0).mean(), 100 * (1 / found[found > 0]).sum() / len(found)
    return [
        settings.name,
        settings.device,
        f"{hit_rate:.2f} / {mrr:.2f}",
        format_number(sessions.target_count / seconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    exporting, running = commands.add_parser("export"), commands.add_parser("run")
    exporting.add_argument("dataset")
    exporting.add_argument("file", type=Path)
    running.add_argument("file", type=Path)
    running.add_argument("--model", default="hybrid")
    running.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    running.add_argument("--replay", type=float)
    running.add_argument("--negatives", type=int)
    running.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.command == "export":
        export_dataset(arguments.dataset, arguments.file)
    else:
        settings = ModelSettings(
            name=arguments.model,
            device=arguments.device,
            replay=arguments.replay,
            negatives=arguments.negatives,
        )
        print_row(measure_accuracy(arguments.file, settings, arguments.seed))


if __name__ == "__main__":
    main()
