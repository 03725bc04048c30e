"""The standard preprocessing of session-based recommendation papers, from raw sessions to a benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import polars as pl

from nextclick_simulator.shifts import plant_shift
from nextclick_simulator.task import ShiftKind
from nextclick_streams.errors import UserError

DAY_MS = 86_400_000
_LENGTH = pl.len().over("session_id")


@dataclass(frozen=True)
class PreprocessingOptions:
    """Filter and split parameters. The defaults are those of SR-GNN."""

    min_item_clicks: int = 5
    min_session_clicks: int = 2
    max_session_clicks: int | None = None
    test_ms: int = 7 * DAY_MS
    # Split by date instead of timestamp, for data with a synthetic time of day.
    whole_days: bool = False
    fraction: Fraction = Fraction(1)
    # Label periods of this length instead of splitting.
    period_ms: int | None = None
    # Plant this shift after the fraction `shift_start` of the clicks, instead of splitting by time.
    shift: ShiftKind | None = None
    shift_start: Fraction = Fraction(2, 3)
    seed: int = 0


def preprocess_clicks(
    clicks: pl.DataFrame, options: PreprocessingOptions
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield each step's name and remaining clicks, in time order. The last adds a `split` or `period` column."""
    end = pl.col("timestamp").max().over("session_id")
    # Compute each session's end time before any of its clicks is filtered out.
    clicks = clicks.with_columns(end=end // DAY_MS * DAY_MS if options.whole_days else end)
    long_enough = options.min_session_clicks <= _LENGTH
    filters = {
        f"sessions of {options.min_session_clicks} or more clicks": long_enough,
        f"items of {options.min_item_clicks} or more clicks": pl.len().over("item_id")
        >= options.min_item_clicks,
        "sessions that are still long enough": long_enough,
    }
    if options.max_session_clicks:
        filters[f"sessions of at most {options.max_session_clicks} clicks"] = (
            options.max_session_clicks >= _LENGTH
        )
    for name, keep in filters.items():
        clicks = clicks.filter(keep)
        if clicks.is_empty():
            raise UserError(f"No click is left after keeping {name}. Loosen that limit, or give more clicks.")
        yield name, clicks
    if options.shift:
        yield (
            f"{options.shift} shift",
            plant_shift(clicks.drop("end"), options.shift, options.shift_start, options.seed),
        )
        return
    if options.period_ms:
        yield "periods", _assign_periods(clicks, options.period_ms).drop("end")
        return
    clicks = _assign_splits(clicks, options)
    yield "test sessions, of items seen in training", clicks.drop("end")
    if options.fraction < 1:
        yield (
            f"the latest {options.fraction} of training",
            _keep_latest_fraction(clicks, options.fraction).drop("end"),
        )


def _assign_periods(clicks: pl.DataFrame, period_ms: int) -> pl.DataFrame:
    """Add a `period` column, aligned to the last session so that only the first period can be partial."""
    age = (pl.col("end").max() - pl.col("end")) // period_ms
    clicks = clicks.with_columns(period=age.max() - age)
    if clicks["period"].n_unique() < 2:
        raise UserError("All sessions fall into one period. Give a shorter --period.")
    return clicks


def _assign_splits(clicks: pl.DataFrame, options: PreprocessingOptions) -> pl.DataFrame:
    boundary = pl.col("end").max() - options.test_ms
    # As in the papers, a session that ends exactly on the boundary is in neither split.
    clicks = clicks.filter(pl.col("end") != boundary).with_columns(is_test=pl.col("end") > boundary)
    known = clicks.filter(~pl.col("is_test"))["item_id"].unique()
    if known.is_empty():
        raise UserError("No session ends before the test period starts. Give a shorter --test.")
    clicks = clicks.filter(pl.col("item_id").is_in(known.implode())).filter(
        options.min_session_clicks <= _LENGTH
    )
    if not clicks["is_test"].any():
        raise UserError("No test session has enough items that training has seen. Give a longer --test.")
    split = pl.when("is_test").then(pl.lit("test")).otherwise(pl.lit("train"))
    return clicks.with_columns(split=split).drop("is_test")


def _keep_latest_fraction(clicks: pl.DataFrame, fraction: Fraction) -> pl.DataFrame:
    """Keep the test split, and the fewest latest training sessions that contain `fraction` of the training
    targets.
    """
    sessions = (
        clicks.filter(split="train")
        .group_by("session_id", maintain_order=True)
        .agg(pl.col("end").first(), targets=pl.len().cast(pl.Int64) - 1)
        .sort("end", maintain_order=True)
    )
    later_targets = sessions["targets"].cum_sum(reverse=True) - sessions["targets"]
    kept = sessions.filter(later_targets < max(1, int(int(sessions["targets"].sum()) * fraction)))[
        "session_id"
    ]
    return clicks.filter((pl.col("split") == "test") | pl.col("session_id").is_in(kept.implode()))
