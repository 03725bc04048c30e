"""Exports an evaluation report as a data frame, CSV, LaTeX or HTML."""

import statistics
from collections.abc import Mapping
from typing import BinaryIO

import polars as pl

from nextclick.offline.evaluation.report import Report, format_run_summary, get_ranking_metrics
from nextclick.offline.evaluation.tables import build_report_tables
from nextclick.offline.evaluation.verdict import find_leaders
from nextclick.offline.outputs import write_json
from nextclick.terminal import format_metric_title, format_percent

_FORMULA_PREFIX_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | dict.fromkeys(map(chr, range(32)), " ")
)


def write_reports(report: Report, files: Mapping[str, BinaryIO]) -> None:
    """Write `report` to each of `files`, in the format of its key (`--report`, `--csv`, `--latex` or `--html`)."""
    if "--report" in files:
        write_json(files["--report"], report)
    if "--csv" in files:
        files["--csv"].write(format_csv(report).encode())
    if "--latex" in files:
        files["--latex"].write(format_latex(report).encode())
    if "--html" in files:
        from nextclick.http.dashboard.page import render_report_page

        content = {"report": report, "models": list(report["models"]), "tables": build_report_tables(report)}
        files["--html"].write(render_report_page(content))


def build_report_frame(report: Report) -> pl.DataFrame:
    """Return one row per model and slice. Rows of the slice `all` include the headline metrics' intervals."""
    run = {"data": ", ".join(report["data"]["files"])}
    run |= {key: report[key] for key in ("protocol", "goal", "validation", "seeds")}
    rows = []
    for name, model in report["models"].items():
        intervals = {
            f"{metric}_{side}": interval[side]
            for metric, interval in model["intervals"].items()
            for side in ("low", "high")
        }
        rows += [
            run
            | {"model": name, "slice": slice_name}
            | slice_metrics
            | (intervals if slice_name == "all" else {})
            for slice_name, slice_metrics in model["slices"].items()
            if slice_metrics["targets"]
        ]
    return pl.DataFrame(rows, infer_schema_length=None)


def format_csv(report: Report) -> str:
    """Return `report` as CSV. Cells that a spreadsheet would evaluate as formulas are prefixed with an apostrophe."""
    return (
        build_report_frame(report)
        .with_columns(pl.col(pl.String).str.replace(_FORMULA_PREFIX_PATTERN, "'$1"))
        .write_csv()
    )


def format_latex(report: Report) -> str:
    """Return `report` as a booktabs table in percent, with each column's maximum in bold.

    With several seeds, each cell has their standard deviation and a significance mark.
    """
    models, metrics, significance = report["models"], get_ranking_metrics(report), report["significance"]

    def format_cell(name: str, metric: str) -> str:
        text = format_percent(models[name]["metrics"][metric])
        if len(models) > 1 and name in find_leaders(report, metric):
            text = f"\\textbf{{{text}}}"
        if significance and name in (worse := significance[metric]["worse"]):
            text += r"$^\dagger$"
        elif significance and len(worse) == len(models) - 1:
            text += "$^*$"
        if report["seeds"] > 1:
            deviation = statistics.stdev(run[metric] or 0 for run in models[name]["by_seed"])
            text += rf" {{\scriptsize$\pm${format_percent(deviation)}}}"
        return text

    caption = f"{format_run_summary(report)}, in percent.".translate(_LATEX_ESCAPES)
    if report["seeds"] > 1:
        caption += r" $\pm$ is the standard deviation over seeds."
    if significance:
        caption += (
            r" $^*$Better than every other model, and $^\dagger$worse than the best, by paired 95\% intervals"
            " over sessions and seeds."
        )
    rows = [
        [name.translate(_LATEX_ESCAPES), *(format_cell(name, metric) for metric in metrics)]
        for name in models
    ]
    header, *body = (
        " & ".join(row) + r" \\" for row in (["Model", *map(format_metric_title, metrics)], *rows)
    )
    lines = [r"\begin{table}", r"\centering", f"\\caption{{{caption}}}"]
    lines += [f"\\begin{{tabular}}{{l{'r' * len(metrics)}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
