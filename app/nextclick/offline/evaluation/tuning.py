"""Hyperparameter search with Optuna. Trials are scored on validation data only."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from nextclick.offline.evaluation.evaluator import Evaluator, ProgressCallback, build_seeded_settings
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import Settings, load_settings
from nextclick_online_model.plugins.loading import get_plugin_class
from nextclick_online_model.plugins.session_model import SessionModel
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError

NEIGHBOURS_SPACE = {"model.neighbours": "20..1000"}
NETWORK_SPACE = {
    "model.dropout": "0.0..0.5",
    "model.scale": "8.0..25.0",
    "model.learning_rate": "0.0003..0.01",
    "model.embedding_rate": "0.02..0.5",
}
# Other settings would change the evaluation task rather than the model.
_TUNABLE = re.compile(r"model\..+|catalog\..+|window|min_support|retention")


class TuningTrial(NamedTuple):
    changes: dict[str, Any]
    score: float


class TuningResult(NamedTuple):
    """The trials of a search. `trials[0]` uses the unmodified settings."""

    metric: str
    trials: list[TuningTrial]

    @property
    def best(self) -> TuningTrial:
        return max(self.trials, key=lambda trial: trial.score)


def tune_settings(
    paths: Sequence[Path],
    items: Path | None,
    settings: Settings,
    task: Task,
    trial_count: int = 20,
    space: Mapping[str, str] | None = None,
    seed_count: int = 1,
    report_progress: ProgressCallback = lambda message: None,
) -> TuningResult:
    """Run `trial_count` trials. `space` maps each setting to a range ("20..1000") or to choices ("fapat,cspm")."""
    try:
        import optuna
    except ImportError:
        raise UserError("Tuning needs Optuna. Install the `tune` extra, or run: pip install optuna") from None
    search_space = space or _get_default_space(settings)
    distributions = {key: _parse_distribution(key, text, settings) for key, text in search_space.items()}
    evaluator = Evaluator(paths, items, settings, replace(task, validation=True), lambda message: None)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=settings.seed))

    completed_trials: list[TuningTrial] = []
    for trial_number in range(trial_count + 1):
        optuna_trial = study.ask(distributions) if trial_number else None
        changes = optuna_trial.params if optuna_trial else {}
        trial_settings = _apply_changes(settings, changes)
        runs = [
            evaluator.evaluate_model("trial", EmbeddedRuntime(seeded))
            for seeded in build_seeded_settings(trial_settings, seed_count)
        ]
        evaluation = evaluator.build_evaluation({"trial": trial_settings}, {"trial": runs})
        metric, public_settings = evaluation.headline_metrics[0], trial_settings.to_public_dict()
        score = evaluation.metrics("trial")[metric] or 0.0
        if optuna_trial:
            study.tell(optuna_trial, score)
        completed_trials.append(
            TuningTrial({key: reduce(getitem, key.split("."), public_settings) for key in changes}, score)
        )
        report_progress(f"Trial {trial_number} of {trial_count}: {100 * score:.2f}")
    return TuningResult(metric, completed_trials)


def _get_default_space(settings: Settings) -> dict[str, str]:
    name, plugin_class = settings.model.name, get_plugin_class(settings.model.name)
    if name in ("repeat", "popular") or (plugin_class and issubclass(plugin_class, SessionModel)):
        raise UserError(f"Say what to tune for {name}, as in --search model.options.decay=0.1..0.9.")
    has_network = name != "neighbours" and (name != "hybrid" or settings.model.neural != "none")
    space = NEIGHBOURS_SPACE if name in ("hybrid", "neighbours") else {}
    return space | NETWORK_SPACE if has_network else space


def _parse_distribution(key: str, text: str, settings: Settings) -> Any:
    from optuna import distributions

    if not _TUNABLE.fullmatch(key):
        raise UserError(
            f"--search {key}: only model.*, catalog.*, window, min_support and retention are tuned."
        )
    values = text.split("..") if ".." in text else text.split(",")
    for value in values:  # Validate every value before the first trial runs.
        _apply_changes(settings, {key: value})
    if ".." not in text:
        return distributions.CategoricalDistribution(values)
    is_integer = all(re.fullmatch(r"-?[0-9]+", value) for value in values)
    try:
        low, high = map(int if is_integer else float, values)
        distribution_class: Any = (
            distributions.IntDistribution if is_integer else distributions.FloatDistribution
        )
        return distribution_class(low, high, log=0 < 10 * low <= high)
    except ValueError:
        raise UserError(f"--search {key}={text} is no range. Write it as LOW..HIGH, like 0.1..0.5.") from None


def _apply_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    # The search cannot resolve more than four significant digits, and they keep the config file readable.
    texts = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in changes.items()}
    return load_settings(stored=settings, set=[f"{key}={text}" for key, text in texts.items()])
