from fractions import Fraction

import polars as pl
import pytest

from nextclick_simulator.preprocess import DAY_MS, PreprocessingOptions, preprocess_clicks
from nextclick_streams.errors import UserError


def run_preprocessing(sessions, **options):
    """Preprocess `sessions`, given as (day, items). Return the remaining ones as (items, split or period)."""
    rows = [
        (str(index), item, int(day * DAY_MS) + position)
        for index, (day, items) in enumerate(sessions)
        for position, item in enumerate(items)
    ]
    clicks = pl.DataFrame(rows, ["session_id", "item_id", "timestamp"], orient="row")
    *_, (_, remaining) = preprocess_clicks(clicks, PreprocessingOptions(**{"min_item_clicks": 1} | options))
    grouped = remaining.group_by("session_id", maintain_order=True)
    return grouped.agg(pl.col("item_id").str.join(""), pl.nth(-1).first()).drop("session_id").rows()


def test_filters_run_once_and_ignore_single_click_sessions():
    sessions = [(1, "x"), (1, "x"), (2, "axb"), (3, "cy"), (4, "abc"), (20, "ab")]
    assert run_preprocessing(sessions, min_item_clicks=2) == [
        ("ab", "train"),
        ("abc", "train"),
        ("ab", "test"),
    ]


def test_max_session_clicks_drops_long_sessions():
    assert run_preprocessing([(1, "ab"), (2, "abab"), (20, "ba")], max_session_clicks=3) == [
        ("ab", "train"),
        ("ba", "test"),
    ]


def test_test_split_keeps_only_training_items():
    assert run_preprocessing([(1, "ab"), (19, "anb"), (20, "an")]) == [("ab", "train"), ("ab", "test")]


def test_whole_days_drops_boundary_day():
    sessions = [(12.9, "ab"), (13.1, "aa"), (13.9, "bb"), (20.5, "ba")]
    assert [split for _, split in run_preprocessing(sessions)] == ["train", "train", "test", "test"]
    assert run_preprocessing(sessions, whole_days=True) == [("ab", "train"), ("ba", "test")]


def test_fraction_counts_targets_and_preserves_test_split():
    sessions = [(1, "zaaaaa"), (2, "ab"), (3, "bab"), (20, "zb")]
    assert run_preprocessing(sessions, fraction=Fraction(1, 4)) == [("bab", "train"), ("zb", "test")]
    assert run_preprocessing(sessions, fraction=Fraction(3, 8)) == [
        ("ab", "train"),
        ("bab", "train"),
        ("zb", "test"),
    ]


def test_periods_align_to_last_session():
    sessions = [(day, "ab") for day in (1, 4, 9, 11, 17)]
    assert [period for _, period in run_preprocessing(sessions, period_ms=7 * DAY_MS)] == [0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"min_item_clicks": 5}, "items of 5 or more"),
        ({"test_ms": 30 * DAY_MS}, "shorter --test"),
        ({}, "longer --test"),
        ({"period_ms": 30 * DAY_MS}, "shorter --period"),
    ],
)
def test_empty_result_error_names_failing_step(recipe, message):
    with pytest.raises(UserError, match=message):
        run_preprocessing([(1, "ab"), (20, "cd")], **recipe)
