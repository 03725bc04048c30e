"""Offline evaluation protocols: the training data and test queries of each round."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextclick_simulator.subsets import ClickSubset, EvaluationQueries, Mask
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError
from nextclick_streams.events import CLICK_TYPES

DAY_MS = 86_400_000
VALIDATION_SPLITS = ("valid", "validation")
MAX_PERIODS = 1_000
ORDER_PREFIX_LENGTH = 2
# Streaming protocols query only this many events of a session, which bounds the weight of a long session.
MAX_QUERY_POSITION = 29
AMONG_NEW = "among new"
# The fraction of training sessions used for validation. Daily protocols need more: one query per session.
_VALIDATION_FRACTION, _DAILY_VALIDATION_FRACTION = 0.1, 0.2
# 1 for a session's last click.
_FROM_END = (pl.len() - pl.int_range(pl.len())).over("session")
_NO_TARGETS = {
    "return-visit": "no test session has a visitor_id that came on an earlier day",
    "rest-of-order": f"no test session has a further item after its first {ORDER_PREFIX_LENGTH} clicks",
    "next-cart": "no test session has a view before the first event of an item that it adds to the cart",
    "next-purchase": "no test session has a view before the first event of an item that it buys",
    "new-items": "nobody's last click is on an item whose id matches --new-items",
}


@dataclass(frozen=True)
class EvaluationRound:
    """One round: train on `learn`, freeze the model, and evaluate on `test`.

    `known` marks the items trained on so far, and `new` those first seen in the last tenth of the training
    clicks.
    """

    name: str
    learn: ClickSubset
    test: EvaluationQueries
    known: Mask
    new: Mask
    # For daily protocols, the midnight timestamp at which the queries are made.
    until: int = 0


class ClickLog:
    """A file's clicks in time order, with items as integer indices.

    Sessions are identified by the `session` column, or by `session_id` if it is absent.
    """

    def __init__(self, frame: pl.DataFrame) -> None:
        ids = frame["item_id"].unique(maintain_order=True)
        self.item_ids = np.array(ids.to_list(), object)
        self.frame = frame.with_row_index("row").with_columns(
            item=pl.col("item_id").cast(pl.Enum(ids)).to_physical().cast(pl.Int32),
            session="session" if "session" in frame.columns else "session_id",
        )

    def build_rounds(self, task: Task) -> list[EvaluationRound]:
        protocol = {
            "split": self._iter_split_rounds,
            "periods": self._iter_period_rounds,
            "last-item": self._iter_last_item_rounds,
            "next-cart": self._iter_streaming_rounds,
            "next-purchase": self._iter_streaming_rounds,
            "new-items": self._iter_new_item_rounds,
            "return-visit": self._iter_daily_rounds,
            "rest-of-order": self._iter_daily_rounds,
        }
        rounds = list(protocol[task.protocol](task, CLICK_TYPES.index(task.target_type)))
        if not any(len(round_.test.clicks) for round_ in rounds):
            cause = _NO_TARGETS.get(task.protocol, "no test session has a second click to predict")
            if task.goal != "view" and not task.is_streaming:
                cause += f", or none of the targets is a {task.goal}"
            location = " in the validation data" if task.validation else ""
            raise UserError(f"There is nothing to test on{location}: {cause}.")
        return rounds

    def _iter_split_rounds(self, task: Task, goal: int) -> Iterator[EvaluationRound]:
        frame = self._label_test_clicks(task, _VALIDATION_FRACTION)
        yield self._build_next_click_round(
            "test", frame.filter(~pl.col("tested")), frame.filter("tested"), goal
        )

    def _iter_period_rounds(self, task: Task, goal: int) -> Iterator[EvaluationRound]:
        count = self._require_column("period", task).n_unique()
        if not 2 <= count <= MAX_PERIODS:
            raise UserError(
                f"The periods protocol takes 2 to {MAX_PERIODS:,} periods; the clicks have {count:,}."
            )
        # Numeric periods are sorted by value. Named periods, such as months, follow the order of their clicks.
        periods = self.frame.partition_by("period", maintain_order=True)
        if self.frame["period"].dtype.is_numeric():
            periods.sort(key=lambda period: period["period"][0])
        if task.validation:  # every later period is test data
            latest = _select_latest_sessions(_VALIDATION_FRACTION)
            periods = [periods[0].filter(~latest), periods[0].filter(latest)]
        first_indices, trained_count = (
            self._find_first_indices(pl.concat(period["item"] for period in periods)),
            0,
        )
        for learn, test in pairwise(periods):
            trained_count += len(learn)
            known, new = _compute_item_masks(first_indices, trained_count)
            part = self._create_subset(test.filter(known[test["item"].to_numpy()]))
            queries = EvaluationQueries.from_next_clicks(part, np.ones(len(part), bool), goal)
            yield EvaluationRound(str(test["period"][0]), self._create_subset(learn), queries, known, new)

    def _iter_daily_rounds(self, task: Task, goal: int) -> Iterator[EvaluationRound]:
        """Yield one round per day, which evaluates the day's test sessions before training on that day."""
        day = pl.col("timestamp") // DAY_MS
        frame = self._label_test_clicks(task, _DAILY_VALIDATION_FRACTION).with_columns(
            day=day.min().over("session"), first_day=day.min().over("visitor_id")
        )
        tests, prefix_length = frame.filter("tested"), ORDER_PREFIX_LENGTH
        if task.protocol == "return-visit":
            returning = pl.col("visitor_id").is_not_null() & (pl.col("first_day") < pl.col("day"))
            tests, prefix_length = tests.filter(returning.any().over("session")), 0
        first_indices, trained_count = self._find_first_indices(frame["item"]), 0
        for test in tests.sort("day", maintain_order=True).partition_by("day", maintain_order=True):
            midnight = test["day"][0] * DAY_MS
            before = frame["timestamp"].search_sorted(midnight, "left")
            queries = EvaluationQueries.from_session_remainders(
                self._create_subset(test), prefix_length, goal
            )
            name = str(np.datetime64(midnight, "ms").astype("datetime64[D]"))
            learn, trained_count = self._create_subset(frame[trained_count:before]), before
            yield EvaluationRound(
                name, learn, queries, *_compute_item_masks(first_indices, trained_count), until=midnight
            )

    def _iter_streaming_rounds(self, task: Task, goal: int) -> Iterator[EvaluationRound]:
        """Yield one round whose `learn` is the whole stream. Each query is answered before its click is learned."""
        frame = self._label_test_clicks(task, _DAILY_VALIDATION_FRACTION)
        queries = EvaluationQueries.from_later_events(
            self._create_subset(frame.filter("tested")), MAX_QUERY_POSITION, goal
        )
        trained = frame.filter(~pl.col("tested"))["item"]
        masks = _compute_item_masks(self._find_first_indices(trained), len(trained))
        yield EvaluationRound("test", self._create_subset(frame), queries, *masks)

    def _iter_last_item_rounds(self, task: Task, goal: int) -> Iterator[EvaluationRound]:
        frame = self._merge_visitor_sessions(task)
        yield self._build_next_click_round("test", frame.filter(_FROM_END > 2), frame, goal, last_only=True)

    def _iter_new_item_rounds(self, task: Task, goal: int) -> Iterator[EvaluationRound]:
        held_out = task.select_held_out(self.item_ids.tolist())
        frame = self._merge_visitor_sessions(task).with_columns(
            last=_FROM_END == 1, held_out=pl.col("item_id").is_in(held_out)
        )
        learn = frame.filter(~pl.col("held_out") & ~pl.col("last"))
        test = frame.filter(pl.col("held_out").last().over("session"), ~pl.col("held_out") | pl.col("last"))
        among_all = self._build_next_click_round("among all", learn, test, goal, last_only=True)
        yield among_all
        among_new = replace(among_all.test, candidates=held_out)
        yield replace(among_all, name=AMONG_NEW, learn=self._create_subset(learn.clear()), test=among_new)

    def _build_next_click_round(
        self, name: str, learn: pl.DataFrame, test: pl.DataFrame, goal: int, last_only: bool = False
    ) -> EvaluationRound:
        if learn.is_empty():
            raise UserError("There is nothing to learn from: the protocol leaves no click for training.")
        part = self._create_subset(test)
        queries = EvaluationQueries.from_next_clicks(part, (part.remaining == 1) | (not last_only), goal)
        known, new = _compute_item_masks(self._find_first_indices(learn["item"]), len(learn))
        return EvaluationRound(name, self._create_subset(learn), queries, known, new)

    def _label_test_clicks(self, task: Task, validation_fraction: float) -> pl.DataFrame:
        """Return the clicks available to `task`, with a boolean `tested` column."""
        splits = set(self._require_column("split", task).unique())
        if unknown := sorted(splits - {"train", *VALIDATION_SPLITS, "test"}):
            raise UserError(f"The `split` column holds {unknown[0]!r}. Use train, valid or test.")
        if splits == {"test"}:
            raise UserError("There is nothing to learn from: no click has `train` in its `split` column.")
        split = pl.col("split")
        if not task.validation:
            frame = self.frame.filter(~split.is_in(VALIDATION_SPLITS)) if task.skip_valid else self.frame
            return frame.with_columns(tested=split == "test")
        marked = splits.intersection(VALIDATION_SPLITS)
        tested = split != "train" if marked else _select_latest_sessions(validation_fraction)
        return self.frame.filter(split != "test").with_columns(tested=tested)

    def _merge_visitor_sessions(self, task: Task) -> pl.DataFrame:
        """Merge each visitor's clicks into one session. Validation drops the last click, which is the test target."""
        visitor = pl.col("visitor_id").forward_fill().backward_fill().over("session")
        frame = self.frame.with_columns(
            session=pl.coalesce("v" + visitor, "s" + pl.col("session")),
            session_id=pl.coalesce(visitor, "session_id"),
            visitor_id=pl.lit(None, pl.String),  # or the session would also be used as its own history
        )
        return frame.filter(_FROM_END > 1) if task.validation else frame

    def _require_column(self, name: str, task: Task) -> pl.Series:
        if name not in self.frame.columns:
            raise UserError(
                f"The {task.protocol} protocol needs a `{name}` column, and the clicks have none. "
                "Add it, for instance with `nextclick prepare`, or use `nextclick replay`, which needs none."
            )
        if missing := self.frame[name].null_count():
            raise UserError(f"{missing:,} clicks have an empty `{name}`. Give every click one.")
        return self.frame[name]

    def _create_subset(self, frame: pl.DataFrame) -> ClickSubset:
        return ClickSubset(frame, self.item_ids)

    def _find_first_indices(self, items: pl.Series) -> NDArray[np.int64]:
        """Return the index of each item's first occurrence in `items`, or `len(items)` if it has none."""
        indices = np.full(len(self.item_ids), len(items))
        np.minimum.at(indices, items.to_numpy(), np.arange(len(items)))
        return indices


def _compute_item_masks(first_indices: NDArray[np.int64], trained_count: int) -> tuple[Mask, Mask]:
    known = first_indices < trained_count
    return known, known & (first_indices >= trained_count * 9 // 10)


def _select_latest_sessions(fraction: float) -> pl.Expr:
    session_rank = pl.col("row").max().over("session").rank("dense")
    return session_rank > session_rank.max() * (1 - fraction)
