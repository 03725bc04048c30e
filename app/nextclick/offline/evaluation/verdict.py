"""States which model of an evaluation report is best."""

from nextclick.offline.evaluation.report import Report
from nextclick.terminal import format_metric_title

# Differences below half of the last displayed digit are ties.
TIE_TOLERANCE = 0.00005


def find_leaders(report: Report, metric: str) -> list[str]:
    """Return the models whose `metric` is highest, or ties with the highest."""
    values = {name: model["metrics"][metric] or 0 for name, model in report["models"].items()}
    return [name for name, value in values.items() if max(values.values()) - value < TIE_TOLERANCE]


def find_overall_best(report: Report) -> str | None:
    """Return the model that leads on every headline metric, unless it ties or its lead is not significant."""
    best, (first, *others) = report["best"], report["headline"]
    if not best or best["significant"] is False or len(find_leaders(report, first)) > 1:
        return None
    return best["model"] if all(best["model"] in find_leaders(report, metric) for metric in others) else None


def format_verdict(report: Report) -> str | None:
    """Return the verdict on the headline metrics, or None for a single model."""
    if not (best := report["best"]):
        return None
    first, *others = report["headline"]
    leaders, title = find_leaders(report, first), format_metric_title(first)
    if len(leaders) > 1:
        sentences = [f"{' and '.join(leaders)} tie on {title}."]
    else:
        interval = "" if best["low"] is None else f" ({100 * best['low']:.2f} to {100 * best['high']:.2f})"
        lead = f"{best['model']} leads {best['against']} by {100 * best['mean']:.2f} points of {title}"
        sentences = [f"{lead}{interval}."]
        if best["significant"] is not None:
            sentences += [
                "That is significant." if best["significant"] else "That is not significant, so they tie."
            ]
    for metric in others:
        other_leaders, other_title = find_leaders(report, metric), format_metric_title(metric)
        verb = "leads" if len(other_leaders) == 1 else "lead"
        outcome = f"{' and '.join(other_leaders)} {verb} on {other_title}."
        if set(leaders).isdisjoint(other_leaders):
            sentences.append(f"{title} and {other_title} disagree: {outcome}")
        elif len(other_leaders) < len(leaders):
            sentences.append(outcome)
    if report["seeds"] == 1:
        sentences.append("One seed cannot tell a better model from a luckier one. Add --seeds 5.")
    return " ".join(sentences)
