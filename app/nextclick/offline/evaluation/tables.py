"""Builds the tables of an evaluation report, for both the terminal and the HTML page."""

from collections.abc import Iterator

from nextclick.offline.evaluation.report import Report, format_run_summary, get_ranking_metrics
from nextclick.offline.evaluation.verdict import find_overall_best
from nextclick.terminal import TextTable, format_metric_title, format_percent


def build_report_tables(report: Report) -> list[TextTable]:
    return [table for table in _iter_tables(report) if table.rows]


def _iter_tables(report: Report) -> Iterator[TextTable]:
    models, headline = report["models"], report["headline"]
    first = next(iter(models.values()))
    titles = [format_metric_title(metric) for metric in headline]
    periods = sum(bool(period["targets"]) for period in first["periods"])
    mean = f", the mean of {periods} periods" if report["protocol"] == "periods" else ""
    best, ranking = report["best"], get_ranking_metrics(report)
    variance_sources = "sessions and seeds" if report["seeds"] > 1 else "sessions, but not of the seed"

    yield _build_metric_table(
        f"Accuracy: {format_run_summary(report)}",
        ["Model"],
        [
            (
                [name + " (best)" * (name == find_overall_best(report))],
                _select_metrics(model["metrics"], ranking),
            )
            for name, model in models.items()
        ],
        f"Percent of {report['targets']:,} targets in {report['sessions']:,} sessions{mean}.",
    )
    yield _build_metric_table(
        "Plugin models with fallback items, as they are served",
        ["Model"],
        [
            ([name], _select_metrics(model["padded"], ranking))
            for name, model in models.items()
            if model["padded"]
        ],
        "Every other table scores only the items that a plugin model returned.",
    )
    if best:
        yield TextTable(
            "The best against the second best",
            ["Best", "Second", format_metric_title(best["metric"])],
            [[best["model"], best["against"], _format_interval(best, "+.2f")]],
            report["verdict"],
            label_column_count=2,
        )
    yield TextTable(
        "95% intervals",
        ["Model", *titles],
        [
            [name, *(_format_interval(model["intervals"][metric], ".2f") for metric in headline)]
            for name, model in models.items()
        ],
        f"They cover the choice of {variance_sources}.",
    )
    differences: dict[tuple[str, str], list[str]] = {}
    for row in report["comparisons"]:
        differences.setdefault((row["model"], row["slice"]), []).append(_format_interval(row, "+.2f"))
    yield TextTable(
        f"Difference from {next(iter(models))}",
        ["Model", "Targets", *titles],
        [[*labels, *cells] for labels, cells in differences.items()],
        f"In points, with paired 95% intervals that cover the choice of {variance_sources}.",
        label_column_count=2,
    )
    yield TextTable(
        f"Slices, {' / '.join(titles)}",
        ["Slice", "Targets", *models],
        [
            [
                slice_name,
                f"{counts['targets']:,}",
                *(_format_metrics(model["slices"][slice_name], headline) for model in models.values()),
            ]
            for slice_name, counts in first["slices"].items()
            if counts["targets"]
        ],
        "Length is the number of clicks that the model had seen.",
    )
    yield TextTable(
        f"Periods, {' / '.join(titles)}",
        ["Period", "Targets", *models],
        [
            [period["period"], f"{period['targets']:,}"]
            + [_format_metrics(model["periods"][period_index], headline) for model in models.values()]
            for period_index, period in enumerate(first["periods"])
            if report["protocol"] == "periods"
        ],
    )
    extra_metrics = [name for name in list(first["metrics"])[-2:] if name not in ranking]
    yield _build_metric_table(
        "Lists",
        ["Model"],
        [
            ([name], _select_metrics(model["metrics"], extra_metrics) | model["lists"])
            for name, model in models.items()
        ],
        "Coverage is the share of the file's items that some list held." if first["lists"] else "",
    )
    yield _build_metric_table(
        "Attribute estimation and diversity",
        ["Model", "Attribute"],
        _get_section_rows(models, "attributes"),
        "A hit is an item with the target's value. Diversity is the share of a list's pairs that differ.",
    )
    yield _build_metric_table(
        "The next several clicks", ["Model", "Clicks"], _get_section_rows(models, "next")
    )
    yield TextTable(
        "Compact patterns",
        ["Model", "Attribute", "Patterns", "Density"],
        [
            [*labels, f"{patterns['compact']:,}", f"{patterns['density']:.3f}"]
            for labels, patterns in _get_section_rows(models, "patterns")
            if patterns["compact"]
        ],
        "Density is a pattern's edges per node.",
        label_column_count=2,
    )


def _get_section_rows(models: Report, section: str) -> list[tuple[list[str], Report]]:
    return [([name, key], values) for name, model in models.items() for key, values in model[section].items()]


def _build_metric_table(
    title: str, labels: list[str], rows: list[tuple[list[str], Report]], note: str = ""
) -> TextTable:
    metrics = list(dict.fromkeys(metric for _, values in rows for metric in values))
    cells = [[*names, *(format_percent(values.get(metric)) for metric in metrics)] for names, values in rows]
    return TextTable(title, [*labels, *map(format_metric_title, metrics)], cells, note, len(labels))


def _select_metrics(values: Report, metrics: list[str]) -> Report:
    return {metric: values[metric] for metric in metrics}


def _format_metrics(values: Report, metrics: list[str]) -> str:
    return " / ".join(format_percent(values[metric]) for metric in metrics)


def _format_interval(interval: Report, format_spec: str) -> str:
    mean, low, high = (format(100 * (interval[key] or 0), format_spec) for key in ("mean", "low", "high"))
    return mean if interval["low"] is None else f"{mean} [{low}, {high}]"
