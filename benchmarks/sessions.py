"""Reads a public dataset as closed sessions of attribute values, for the miner and drift benchmarks."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.common import DATA

Batch = tuple[list[int], np.ndarray, dict[str, list[str | None]]]


def read_sessions(name: str) -> pl.DataFrame:
    """Return `session_id`, `split`, `end` (epoch ms) and a list column per attribute, sorted by `end`."""
    items = pl.read_parquet(DATA / name / "items.parquet")
    clicks = pl.read_parquet(DATA / name / "clicks.parquet").join(items, "item_id", maintain_order="left")
    end = pl.col("timestamp").max().dt.epoch("ms").alias("end")
    sessions = clicks.group_by("session_id", maintain_order=True)
    return sessions.agg(pl.col("split").first(), end, *items.columns[1:]).sort("end", maintain_order=True)


def iter_miner_batches(sessions: pl.DataFrame, size: int) -> Iterator[Batch]:
    """Yield the miner's input (end times, offsets, values by attribute) for `size` sessions at a time."""
    attributes = [name for name, kind in sessions.schema.items() if kind == pl.List]
    for part in sessions.iter_slices(size):
        offsets = np.append(0, part[attributes[0]].list.len().to_numpy().cumsum())
        yield part["end"].to_list(), offsets, {name: part[name].explode().to_list() for name in attributes}
