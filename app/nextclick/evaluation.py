"""The Python API for offline evaluation, which `nextclick evaluate` also calls."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from nextclick.offline.evaluation.evaluator import Evaluator, ProgressCallback, build_seeded_settings
from nextclick.offline.evaluation.results import Evaluation, ModelRun
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import Settings
from nextclick_simulator.task import Protocol, Task
from nextclick_streams.errors import UserError

__all__ = ["Evaluation", "Task", "evaluate"]


def evaluate(
    paths: Sequence[Path],
    items: Path | None,
    settings_by_name: Mapping[str, Settings],
    protocol: Protocol | Task = "split",
    out: BinaryIO | None = None,
    progress: ProgressCallback = lambda message: None,
    runtime_for: Callable[[Settings], EmbeddedRuntime] = EmbeddedRuntime,
    *,
    seeds: int = 1,
) -> Evaluation:
    """Evaluate each model of `settings_by_name` on the same targets.

    The first model's settings determine how `paths` are read. Each model runs with `seeds` consecutive seeds,
    starting at its own. `out` receives the recommendations of the first seed.
    """
    if not settings_by_name:
        raise UserError("There is no model to evaluate. Give at least one.")
    repeats = {
        name: build_seeded_settings(settings, seeds)[1:] for name, settings in settings_by_name.items()
    }
    task = protocol if isinstance(protocol, Task) else Task(protocol)
    first, *others = settings_by_name.values()
    if any(settings.catalog != first.catalog for settings in others):
        # A model restricted to some attributes is still evaluated on all of them.
        first = replace(first, catalog=replace(first.catalog, attributes=None))
    evaluator = Evaluator(paths, items, first, task, progress)

    runs: dict[str, list[ModelRun]] = {name: [] for name in settings_by_name}
    for name, settings in settings_by_name.items():
        runs[name].append(evaluator.evaluate_model(name, runtime_for(settings), out))
        runs[name] += (
            evaluator.evaluate_model(f"{name}, seed {seed_settings.seed}", EmbeddedRuntime(seed_settings))
            for seed_settings in repeats[name]
        )
    return evaluator.build_evaluation(settings_by_name, runs)
