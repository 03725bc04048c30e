"""Evaluation targets and their slice masks."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nextclick_simulator.protocols import AMONG_NEW, EvaluationRound
from nextclick_simulator.subsets import IntArray, Mask
from nextclick_simulator.task import Task
from nextclick_streams.events import CART, PURCHASE

# Inclusive ranges of the prefix length, by slice name.
PREFIX_LENGTH_RANGES = {"1": (1, 1), "2": (2, 2), "3-4": (3, 4), "5-9": (5, 9), "10+": (10, np.inf)}


@dataclass(frozen=True)
class EvaluationTargets:
    """Arrays with one value per target. Query, session and period indices start at 0."""

    query_indices: IntArray
    sessions: IntArray
    periods: IntArray
    period_names: list[str]
    slices: dict[str, Mask]
    training_target_count: int

    @classmethod
    def from_rounds(cls, rounds: list[EvaluationRound], task: Task) -> Self:
        by_period = task.protocol == "periods"
        columns, query_offset, session_offset = [], 0, 0
        for round_index, round_ in enumerate(rounds):
            test, part = round_.test, round_.test.part
            query_indices, sessions = (
                test.query_indices + query_offset,
                test.sessions[test.query_indices] + session_offset,
            )
            columns.append((query_indices, sessions, np.full(len(sessions), round_index if by_period else 0)))
            query_offset += len(test.sessions)
            session_offset += len(part.lengths)
        query_indices, sessions, periods = map(np.concatenate, zip(*columns, strict=True))
        by_round = [_build_round_slice_masks(round_) for round_ in rounds]
        slices = {name: np.concatenate([masks[name] for masks in by_round]) for name in by_round[0]}
        for name in ("cart", "purchase", AMONG_NEW):
            if not slices[name].any():
                del slices[name]
        names = [round_.name for round_ in rounds] if by_period else ["test"]
        training_target_count = sum(len(round_.learn) - len(round_.learn.lengths) for round_ in rounds)
        return cls(query_indices, sessions, periods, names, slices, training_target_count)

    def average_by_query(
        self, values: NDArray[np.float64], target_mask: Mask
    ) -> tuple[NDArray[np.float64], IntArray]:
        """Average `values` [runs, selected targets] to [runs, queries].

        Also return each query's first target index.
        """
        target_indices = np.flatnonzero(target_mask)
        starts = np.flatnonzero(np.diff(self.query_indices[target_indices], prepend=-1))
        return np.add.reduceat(values, starts, axis=1) / np.diff(
            starts, append=len(target_indices)
        ), target_indices[starts]

    def compute_weights(self, target_mask: Mask) -> NDArray[np.float64]:
        """Return a weight per target in `target_mask`.

        Periods have equal weight, as do the queries within a period.
        """
        query_indices, periods = self.query_indices[target_mask], self.periods[target_mask]
        weights = 1 / np.bincount(query_indices)[query_indices]
        return weights / np.bincount(periods, weights)[periods]


def build_slice_masks(prefix_lengths: IntArray, repeats: Mask, type_mask: Mask) -> dict[str, Mask]:
    """Return a mask over the targets for each slice name. `type_mask` has shape [targets, click types]."""
    return {
        "all": np.ones(len(prefix_lengths), bool),
        "repeat": repeats,
        "non-repeat": ~repeats,
        "cart": type_mask[:, CART],
        "purchase": type_mask[:, PURCHASE],
        **{
            f"length {name}": (low <= prefix_lengths) & (prefix_lengths <= high)
            for name, (low, high) in PREFIX_LENGTH_RANGES.items()
        },
    }


def _build_round_slice_masks(round_: EvaluationRound) -> dict[str, Mask]:
    test, part = round_.test, round_.test.part
    prefix_lengths, items = test.lengths[test.query_indices], part.items[test.clicks]
    slices = build_slice_masks(
        prefix_lengths, part.positions[part.first_clicks[test.clicks]] <= prefix_lengths, test.event_mask
    )
    slices |= {"new item": round_.new[items], "unseen item": ~round_.known[items]}
    # Queries with restricted candidates are easier, so they are excluded from every other slice.
    among_new = np.full(len(items), test.candidates is not None)
    return {name: mask & ~among_new for name, mask in slices.items()} | {AMONG_NEW: among_new}
