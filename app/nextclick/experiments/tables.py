"""Formats an experiment report as terminal tables."""

from typing import Any

from nextclick.experiments.report import METRICS, ReportRow
from nextclick.terminal import TextTable, format_percent

TITLES = {
    "click_through": "Click-through %",
    "conversion": "Conversion %",
    "revenue_per_visitor": "Revenue a visitor",
}
_CLICK_THROUGH_NOTES = {
    "shown": "Click-through is of the answers that were shown.",
    "answers": "Click-through is of the answers to clicks, since no impressions came.",
    "mixed": "Click-through is of each placement's own basis.",
    None: "Click-through needs impressions.",
}


def build_tables(report: ReportRow) -> list[TextTable]:
    shown = [row for row in report["variants"] if not row["shadow"]]
    titles = [TITLES[metric] for metric in METRICS]
    cap = (shown[0]["revenue_per_visitor"] or {}).get("cap")
    cap_note = (
        f" Revenue a visitor counts each visitor up to {_format_amounts({report['currency']: cap})}."
        if cap
        else ""
    )
    all_tables = [
        TextTable(
            "Variants",
            ["Variant", "Visitors", "Clicked", "Purchases", "Revenue", *titles],
            [
                [
                    row["variant"],
                    *_format_counts(row, "visitors", "clicked", "purchases"),
                    _format_amounts(row["revenue_by_currency"]),
                    *_format_rates(row),
                ]
                for row in shown
            ],
            "All that each variant's visitors did, with 95% intervals. "
            + _CLICK_THROUGH_NOTES[report["click_through_of"]]
            + cap_note,
        ),
        TextTable(
            f"Lift over {report['baseline']}, percent",
            ["Variant", *(title.removesuffix(" %") for title in titles)],
            [
                [row["variant"], *(_format_interval(row["lift"][metric], 100, "+.1f") for metric in METRICS)]
                for row in shown
                if row["lift"]
            ],
            " ".join([*report["verdicts"], "The intervals hold however often you look."]),
        ),
        TextTable(
            "Placements",
            ["Variant", "Placement", "Basis", "Clicked", "Carts", "Purchases", "Revenue", *titles],
            [
                [
                    row["variant"],
                    placement_row["placement"],
                    placement_row["click_through_of"] or "-",
                    *_format_counts(placement_row, "clicked", "carts", "purchases"),
                    _format_amounts(placement_row["revenue_by_currency"]),
                    *_format_rates(placement_row),
                ]
                for row in shown
                for placement_row in row["placements"]
            ],
            f"Only sales of an item within {report['attribution']} of a click on it there. "
            "The basis is what click-through is a fraction of.",
            label_column_count=3,
        ),
        TextTable(
            "Shadows",
            ["Variant", "Next clicks", "In its list %", "In the shown list %"],
            [
                [
                    row["variant"],
                    f"{row['targets']:,}",
                    format_percent(row["hit_rate"]),
                    format_percent(row["shown_hit_rate"]),
                ]
                for row in report["variants"]
                if row["shadow"]
            ],
            "Visitors can click on the shown list, so this favours it.",
        ),
    ]
    return [table for table in all_tables if table.rows]


def _format_amounts(amounts: dict[str, float]) -> str:
    return ", ".join(f"{amount:,.2f} {currency}".strip() for currency, amount in amounts.items()) or "0.00"


def _format_counts(row: ReportRow, *names: str) -> list[str]:
    return ["-" if row[name] is None else f"{row[name]:,}" for name in names]


def _format_rates(row: ReportRow) -> list[str]:
    return [
        _format_interval(row[metric], 1 if metric == "revenue_per_visitor" else 100, ",.2f")
        for metric in METRICS
    ]


def _format_interval(estimate: dict[str, Any] | None, scale: int, format_spec: str) -> str:
    if estimate is None:
        return "-"
    mean, low, high = (
        "?" if estimate[key] is None else format(scale * estimate[key], format_spec)
        for key in ("mean", "low", "high")
    )
    return mean if estimate["low"] is None else f"{mean} [{low}, {high}]"
