"""Prints a replay report as terminal tables."""

from typing import Any

from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.terminal import TextTable, format_metric_title, format_percent, print_line, print_table
from nextclick_miner.drift.formatting import format_timestamp
from nextclick_miner.graphlets.shapes import format_pattern

MAX_PRINTED_PATTERNS = 3
MAX_PRINTED_ALERTS = 10


def print_replay_report(report: dict[str, Any], runtime: EmbeddedRuntime) -> None:
    rate = report["clicks"] / max(report["seconds"], 1e-9)
    if report["clicks"]:
        print_line(
            f"Answered {report['clicks']:,} clicks in {report['seconds']:.1f} s ({rate:,.0f} a second)."
        )
        print_table(_build_accuracy_table(report))
    if (patterns := _build_pattern_table(runtime)).rows:
        print_table(patterns)
    elif not runtime.worker.catalog.attributes:
        print_line("No patterns: the items have no attributes. Give a catalogue with --items.", "dim")

    alerts = report["alerts"]
    print_line()
    print_line(
        f"Drift alerts: {len(alerts)}"
        + (f", the last {MAX_PRINTED_ALERTS} here" * (len(alerts) > MAX_PRINTED_ALERTS)),
        "bold",
    )
    for alert in alerts[-MAX_PRINTED_ALERTS:]:
        print_line(f"{format_timestamp(alert['timestamp'])}  {alert['summary']}")


def _build_accuracy_table(report: dict[str, Any]) -> TextTable:
    parts = {"": report} | ({", test sessions": report["test"]} if report["test"] else {})
    columns = {
        f"{name}{suffix}": part[key]
        for suffix, part in parts.items()
        for name, key in ((report["model"], "metrics"), ("bestsellers", "baseline"))
    }
    columns |= {f"{kind}s": part["metrics"] for kind, part in report.get("by_type", {}).items()}
    rows = [
        [format_metric_title(metric), *(format_percent(column[metric]) for column in columns.values())]
        for metric in report["metrics"]
    ]
    note = f"{report['targets']:,} targets, each scored before it was learned"
    if report["test"]:
        note += f"; {report['test']['targets']:,} of them in test sessions"
    if report["excluded_targets"]:
        note += f"; {report['excluded_targets']:,} more that a rule excludes are not scored"
    return TextTable("Accuracy, percent", ["", *columns], rows, f"{note}.")


def _build_pattern_table(runtime: EmbeddedRuntime) -> TextTable:
    rows = []
    for attribute in runtime.learner.mining.miner.attributes:
        table = runtime.learner.mining.miner.get_frequent_patterns(attribute)
        rows += [
            [attribute, format_pattern(table.get_edges(row)), f"{table.supports[row]:,}"]
            for row in range(min(MAX_PRINTED_PATTERNS, len(table.supports)))
        ]
    return TextTable(
        "Most frequent patterns",
        ["Attribute", "Visitors went between", "Sessions"],
        rows,
        label_column_count=2,
    )
