"""Measures how the hybrid recovers from planted drift: HR@20 after the change, beside two baselines.

    python -m benchmarks.recovery [--dataset yoochoose64] [--clicks 360000] [CASE ...]

The baselines are the same model with `adapt_to_drift = false`, and one that starts from nothing at the change.
Each batch of sessions is ranked before it is learned. Attributes are withheld, since a shift would not move them.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import get_args

import numpy as np
import polars as pl

from benchmarks.common import DATA, print_table
from nextclick.roles.learner import compute_batch_size
from nextclick_online_model.arrays import Array, StateDict, compute_offsets
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.hybrid.model import HybridModel
from nextclick_online_model.settings import ModelSettings
from nextclick_simulator.shifts import plant_shift
from nextclick_simulator.task import ShiftKind

K = 20
CASES = (*get_args(ShiftKind), "none", "crawler")
SHIFT_START = Fraction(2, 3)
# All runs resume from one model, saved this many sessions before the change.
LEAD_IN_SESSIONS = 4000
CRAWLER_CLICKS, CRAWLER_SESSION_LENGTH = 10_000, 10


def build_sessions(clicks: pl.DataFrame, case: str, seed: int) -> tuple[Sessions, Sessions]:
    """Return the sessions before and after the change, by end time. Item indices are the same in every case."""
    ids = pl.Enum(clicks["item_id"].unique(maintain_order=True))
    shifted = plant_shift(clicks, case if case in get_args(ShiftKind) else "abrupt", SHIFT_START, seed)  # type: ignore[arg-type]
    if case not in get_args(ShiftKind):
        shifted = shifted.with_columns(clicks["item_id"])
    shifted = shifted.sort(pl.col("timestamp").max().over("session_id"), "session_id", maintain_order=True)
    before, after = (
        Sessions(
            part["item_id"].cast(ids).to_physical().cast(pl.Int32).to_numpy(writable=True),
            compute_offsets(part["session_id"].rle().struct.field("len").cast(pl.Int64).to_numpy()),
            times=part["timestamp"].dt.epoch("ms").to_numpy(writable=True),
        )
        for part in (shifted.filter(split="train"), shifted.filter(split="test"))
    )
    return before, after


def generate_crawler_sessions(before: Sessions, seed: int) -> Sessions:
    """Return a burst of random clicks without a cookie, in sessions too short for the bot filter."""
    items = np.random.default_rng(seed).choice(np.unique(before.items), CRAWLER_CLICKS)
    offsets = np.arange(0, CRAWLER_CLICKS + 1, CRAWLER_SESSION_LENGTH)
    return Sessions(items, offsets, times=np.full(CRAWLER_CLICKS, before.times.max()))


class StreamRun:
    """A model that learns a stream in the learner's batches. Only the items that it has learned are allowed."""

    def __init__(self, settings: ModelSettings, item_count: int) -> None:
        self.model, self._click_count = HybridModel(settings, 0), 0
        self._metadata = ItemMetadata(
            np.empty((item_count, 0), np.int32), clicked=np.zeros(item_count, np.bool_)
        )

    def resume_from(self, state: StateDict, learned: Sessions) -> StreamRun:
        self._metadata.clicked[learned.items], self._click_count = True, len(learned.items)
        self.model.load_state_dict({name: array.copy() for name, array in state.items()}, self._metadata)
        return self

    def learn_stream(self, sessions: Sessions, scored_stride: int = 0) -> Array:
        """Learn `sessions`, and return the hits of every `scored_stride`-th target, or of none if it is 0."""
        hits, start, target_count, metadata = [np.empty(0, np.bool_)], 0, 0, self._metadata
        while start < len(sessions):
            last_click = sessions.offsets[start] + compute_batch_size(self._click_count)
            end = min(int(sessions.offsets.searchsorted(last_click)), len(sessions))
            batch, start = sessions.select_rows(np.arange(start, end)), end
            if scored_stride and batch.target_count >= scored_stride:
                queries, targets = Queries.from_windows(batch.split_windows(), metadata.item_values)
                rows = slice(-target_count % scored_stride, None, scored_stride)
                queries = replace(queries, positions=queries.positions[rows].copy())
                ranking = self.model.rank_items(queries, metadata, K, metadata.clicked)
                hits.append(ranking.find_ranks(targets[rows]) > 0)
            self.model.wait_for_training()
            metadata.clicked[batch.items] = True
            self.model.learn_sessions(batch, metadata)
            self._click_count, target_count = (
                self._click_count + len(batch.items),
                target_count + batch.target_count,
            )
        return np.concatenate(hits)


def measure_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    clicks = pl.read_parquet(DATA / options.dataset / "clicks.parquet", n_rows=options.clicks)
    clicks = clicks.select("session_id", pl.col("item_id").cast(pl.String), "timestamp")
    settings, item_count = ModelSettings(device="cpu", neural=options.neural), clicks["item_id"].n_unique()
    before, _ = build_sessions(clicks, "none", options.seed)
    history, lead_in = before.split_by_fraction(1 - LEAD_IN_SESSIONS / len(before))
    (trained := StreamRun(settings, item_count)).learn_stream(history)
    state = trained.model.get_state_dict()
    for case in options.cases:
        _, after = build_sessions(clicks, case, options.seed)
        row, adaptations = [case], []
        for adapts in (True, False):
            run = StreamRun(replace(settings, adapt_to_drift=adapts), item_count).resume_from(state, history)
            run.learn_stream(lead_in)
            if case == "crawler":
                run.learn_stream(generate_crawler_sessions(before, options.seed))
            row.append(f"{100 * run.learn_stream(after, options.stride).mean():.2f}")
            adaptations += run.model.get_adaptations() if adapts else []
        if case in get_args(ShiftKind):
            row.append(
                f"{100 * StreamRun(settings, item_count).learn_stream(after, options.stride).mean():.2f}"
            )
        else:
            row.append("")
        yield [*row, ", ".join(f"{each.changed_fraction:.0%}" for each in adaptations) or "none"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--dataset", default="yoochoose64")
    parser.add_argument("--clicks", type=int, default=360_000)
    parser.add_argument("--neural", default="cspm", choices=["cspm", "fapat", "none"])
    parser.add_argument("--stride", type=int, default=1, help="score every n-th target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.cases = options.cases or CASES
    print_table(("Case", "Adapting", "Not adapting", "Cold start", "Clicks set aside"), measure_rows(options))


if __name__ == "__main__":
    main()
