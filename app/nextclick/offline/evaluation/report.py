"""Accessors for an evaluation report, the JSON-compatible data that `--report` writes."""

from typing import Any

Report = dict[str, Any]


def format_run_summary(report: Report) -> str:
    """Return one line with the files, protocol, goal and seed count of `report`."""
    parts = [", ".join(report["data"]["files"]), f"{report['protocol']} protocol"]
    if report["goal"] != "view" or report["protocol"] in ("next-cart", "next-purchase"):
        parts.append(f"goal {report['goal']}")
    if report["validation"]:
        parts.append("validation data")
    parts.append("one seed" if report["seeds"] == 1 else f"mean of {report['seeds']} seeds")
    return ", ".join(parts)


def get_ranking_metrics(report: Report) -> list[str]:
    """Return the HR, MRR and NDCG metric names, or all names if there are none.

    With one target per query, precision and recall are redundant with the hit rate.
    """
    names = list(next(iter(report["models"].values()))["metrics"])
    return [name for name in names if name.startswith(("hr", "mrr", "ndcg"))] or names
