"""Opens the `results` blob that release 0.2.0 wrote for two experiments, after deleting ten visitors."""

import gzip
from pathlib import Path

import msgspec
import pytest

from nextclick.experiments.tables import build_tables
from tests.app.experiments.harness import ExperimentHarness

STORED = msgspec.msgpack.decode(
    gzip.decompress(Path(__file__).with_name("results-format-1.msgpack.gz").read_bytes())
)
VARIANTS = {"old": {"share": 0.25}, "new": {"share": 0.25, "rules": {"blocked": ["y"]}}}


@pytest.fixture
def harness():
    return ExperimentHarness(VARIANTS, {"results": STORED["blob"]})


def test_format_1_keeps_counts_visitors_and_earlier_reports(harness):
    harness.simulate_restart()
    report = harness.results.build_report()
    for row, expected in zip(report["variants"], STORED["report"]["variants"], strict=True):
        for key in expected.keys() - {"placements", "lift", "click_through", "revenue_per_visitor"}:
            assert row[key] == expected[key], key
        assert row["revenue_per_visitor"]["mean"] == pytest.approx(expected["revenue_per_visitor"]["mean"])
        placement, expected_placement = row["placements"][-1], expected["placements"][-1]
        assert placement["revenue"] == expected_placement["revenue"] > 0
        assert placement["click_through"]["mean"] == expected_placement["click_through"]["mean"]
        assert row["click_through"]["mean"] == expected["click_through"]["mean"]
    (earlier,) = report["earlier"]
    assert (
        earlier["variants"][0].items()
        >= (
            STORED["report"]["earlier"][0]["variants"][0]
            | {"placements": earlier["variants"][0]["placements"]}
        ).items()
    )
    assert build_tables(earlier) and harness.results.get_sizes() == {"experiment_visitors": 80}

    totals = [harness.sum_report_field(key) for key in ("visitors", "buyers", "revenue")]
    harness.send_event("v113", "purchase", day=20_000, revenue=100)
    assert [harness.sum_report_field(key) for key in ("visitors", "buyers", "revenue")] == [
        *totals[:2],
        totals[2] + 100,
    ]


def test_only_format_1_is_marked_unreliable(harness):
    harness.results.mark_legacy_unreliable()
    harness.simulate_restart()
    report = harness.results.build_report()
    assert all("unreliable" in entry["warnings"][0] for entry in (report, *report["earlier"]))
    renamed = ExperimentHarness(store=harness.store)
    renamed.send_event("ann")
    renamed.results.mark_legacy_unreliable()
    assert not renamed.results.build_report()["warnings"]
