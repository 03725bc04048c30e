"""Evaluation results: a rank per model, seed and target, and the metrics computed from the ranks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextclick.offline.evaluation import exports
from nextclick.offline.evaluation.report import Report, get_ranking_metrics
from nextclick.offline.evaluation.targets import EvaluationTargets
from nextclick.offline.evaluation.verdict import format_verdict
from nextclick.settings import suggest_name
from nextclick_simulator.bootstrap import Interval, compute_multi_seed_interval
from nextclick_simulator.metrics import DEPTH, METRICS, compute_accuracy, compute_gains, get_metric_names
from nextclick_simulator.protocols import AMONG_NEW
from nextclick_simulator.subsets import Mask
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError

REPORT_FORMAT = 1
COMPARED_SLICES = ("all", "repeat", "non-repeat", "cart", "purchase", AMONG_NEW)


class ModelRun(NamedTuple):
    """The result of one model with one seed."""

    ranks: NDArray[np.int16]  # 1-based; 0 is a miss
    list_metrics: list[dict[tuple[str, ...], float]]  # one entry per period
    patterns: dict[str, dict[str, Any]]
    fit_seconds: float
    test_seconds: float
    # For a `SessionModel`, the ranks in its lists as served, with fallback items.
    padded_ranks: NDArray[np.int16] | None = None


@dataclass(frozen=True)
class ModelResult:
    runs: list[ModelRun]

    @property
    def ranks(self) -> NDArray[np.int16]:
        """The ranks of the first seed's run."""
        return self.runs[0].ranks


@dataclass(frozen=True)
class Evaluation:
    """Results of all models. Each metric is a fraction, averaged over seeds and, under `periods`, over periods."""

    task: Task
    targets: EvaluationTargets
    models: dict[str, ModelResult]
    k: int
    seed: int
    data: dict[str, Any]
    read_report: dict[str, Any]
    manifest: dict[str, Any]
    # For a replay, accuracy per span of event time, and the drift alerts.
    over_time: dict[str, Any] | None = None

    @property
    def protocol(self) -> str:
        return self.task.protocol

    @property
    def seed_count(self) -> int:
        return len(next(iter(self.models.values())).runs)

    @property
    def metric_names(self) -> list[str]:
        return get_metric_names(
            self.k, ["recall"] if self.task.is_daily or self.task.is_streaming else METRICS
        )

    @property
    def headline_metrics(self) -> list[str]:
        """The protocol's primary metrics. Models are ranked by the first."""
        if self.task.is_daily:
            return self.metric_names[-1:]
        if self.task.is_streaming:
            return [f"recall@{min(self.k, 10)}"]
        if self.task.is_per_click:
            return get_metric_names(self.k, ["hr", "mrr"])[-2:]
        return get_metric_names(min(self.k, 10), ["hr", "ndcg"])[-2:]

    def metrics(self, model: str, where: str = "all") -> dict[str, float | None]:
        return self.compute_run_metrics(self.models[model].runs, self._get_slice_mask(where))

    def compute_run_metrics(self, runs: list[ModelRun], mask: Mask) -> dict[str, float | None]:
        weights = self.targets.compute_weights(mask)
        counts = np.sum([np.bincount(run.ranks[mask], weights, DEPTH + 1) for run in runs], axis=0)
        return compute_accuracy(counts, self.metric_names)

    def compute_interval(self, model: str, metric: str | None = None, where: str = "all") -> Interval:
        return self._bootstrap_interval(self._compute_gains(model, metric, where), where)

    def compare(self, model: str, other: str, metric: str | None = None, where: str = "all") -> Interval:
        """Return the paired confidence interval of `model` minus `other`, on the same sessions and seeds."""
        return self._bootstrap_interval(
            self._compute_gains(model, metric, where) - self._compute_gains(other, metric, where), where
        )

    def build_comparison_row(self, model: str, other: str, metric: str, where: str = "all") -> dict[str, Any]:
        """Return the report row that compares `model` with `other`.

        `significant` is None with one seed, which gives no estimate of the variance between seeds.
        """
        interval, significant = self.compare(model, other, metric, where), None
        if self.seed_count > 1 and interval.low is not None and interval.high is not None:
            significant = not interval.low <= 0 <= interval.high
        names = {"model": model, "against": other, "slice": where, "metric": metric}
        return names | msgspec.structs.asdict(interval) | {"significant": significant}

    def rank_models(self) -> list[str]:
        """Return the model names in descending order of the first headline metric."""
        return sorted(self.models, key=lambda model: -(self.metrics(model)[self.headline_metrics[0]] or 0))

    def report(self) -> dict[str, Any]:
        """Return the JSON-compatible report that `--report` writes."""
        return _build_report(self)

    def frame(self) -> pl.DataFrame:
        """Return a data frame with one row per model and slice."""
        return exports.build_report_frame(self.report())

    def to_csv(self) -> str:
        return exports.format_csv(self.report())

    def to_latex(self) -> str:
        return exports.format_latex(self.report())

    def _get_slice_mask(self, where: str) -> Mask:
        if where not in self.targets.slices:
            raise UserError(f"There is no slice {where!r}; {suggest_name(where, self.targets.slices)}")
        return self.targets.slices[where]

    def _compute_gains(self, model: str, metric: str | None, where: str) -> NDArray[np.float64]:
        if not (mask := self._get_slice_mask(where)).any():
            raise UserError(f"The slice {where!r} has no targets, so it has no interval.")
        return compute_gains(
            [run.ranks[mask] for run in self.models[model].runs], metric or self.headline_metrics[0]
        )

    def _bootstrap_interval(self, values: NDArray[np.float64], where: str) -> Interval:
        values, first_targets = self.targets.average_by_query(values, self._get_slice_mask(where))
        return compute_multi_seed_interval(
            values, self.targets.sessions[first_targets], self.targets.periods[first_targets], self.seed
        )


def _build_report(evaluation: Evaluation) -> Report:
    """Build the report. Each model is compared with the first, and the best with the second best."""
    targets, task, headline = evaluation.targets, evaluation.task, evaluation.headline_metrics
    first, *others = evaluation.models
    best, *lower_ranked = evaluation.rank_models()
    counts = {slice_name: int(mask.sum()) for slice_name, mask in targets.slices.items()}
    compared = [
        "all",
        *(slice_name for slice_name in COMPARED_SLICES if 0 < counts.get(slice_name, 0) < counts["all"]),
    ]
    if AMONG_NEW in counts:
        compared = ["all", AMONG_NEW]
    report = {
        "format": REPORT_FORMAT,
        "data": evaluation.data,
        "protocol": task.protocol,
        "goal": task.goal,
        "validation": task.validation,
        "seeds": evaluation.seed_count,
        "targets": counts["all"],
        "learned_targets": targets.training_target_count,
        "sessions": int(np.count_nonzero(np.bincount(targets.sessions[targets.slices["all"]]))),
        "headline": headline,
        "models": {name: _build_model_report(evaluation, name, counts) for name in evaluation.models},
        "best": evaluation.build_comparison_row(best, lower_ranked[0], headline[0]) if lower_ranked else None,
        "comparisons": [
            evaluation.build_comparison_row(other, first, metric, slice_name)
            for other in others
            for slice_name in compared
            for metric in headline
        ],
        "input": evaluation.read_report,
        "manifest": evaluation.manifest,
        "over_time": evaluation.over_time,
    }
    return report | {
        "verdict": format_verdict(report),
        "significance": _test_significance(evaluation, report),
    }


def _test_significance(evaluation: Evaluation, report: Report) -> Report | None:
    """Return, for each ranking metric, its best model and the models that are significantly worse."""
    if evaluation.seed_count == 1 or len(evaluation.models) == 1:
        return None
    significance = {}
    for metric in get_ranking_metrics(report):
        best = max(report["models"], key=lambda name: report["models"][name]["metrics"][metric] or 0)
        others = (name for name in evaluation.models if name != best)
        worse = [
            name for name in others if evaluation.build_comparison_row(best, name, metric)["significant"]
        ]
        significance[metric] = {"best": best, "worse": worse}
    return significance


def _build_model_report(evaluation: Evaluation, name: str, counts: dict[str, int]) -> Report:
    runs, targets = evaluation.models[name].runs, evaluation.targets
    all_mask = targets.slices["all"]
    periods = (all_mask & (targets.periods == index) for index in range(len(targets.period_names)))
    padded_runs = [run._replace(ranks=run.padded_ranks) for run in runs if run.padded_ranks is not None]
    report: Report = {
        "metrics": evaluation.metrics(name),
        "padded": evaluation.compute_run_metrics(padded_runs, all_mask) if padded_runs else None,
        "intervals": {
            metric: msgspec.structs.asdict(evaluation.compute_interval(name, metric))
            for metric in evaluation.headline_metrics
        },
        "by_seed": [evaluation.compute_run_metrics([run], all_mask) for run in runs],
        "slices": {
            slice_name: {"targets": count, **evaluation.metrics(name, slice_name)}
            for slice_name, count in counts.items()
        },
        "periods": [
            {"period": period, "targets": int(mask.sum()), **evaluation.compute_run_metrics(runs, mask)}
            for period, mask in zip(targets.period_names, periods, strict=True)
        ],
        "lists": {},
        "attributes": {},
        "next": {},
        "patterns": runs[0].patterns,
        "seconds": {
            "fit": float(np.mean([run.fit_seconds for run in runs])),
            "test": float(np.mean([run.test_seconds for run in runs])),
        },
    }
    measured = [period for run in runs for period in run.list_metrics]
    for key in dict.fromkeys(key for period in measured for key in period):
        branch = report
        for step in key[:-1]:
            branch = branch.setdefault(step, {})
        branch[key[-1]] = float(np.mean([period[key] for period in measured if key in period]))
    return report
