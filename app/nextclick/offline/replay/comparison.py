"""Replays one click stream through several models in lockstep, and compares them per click."""

import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, tee
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from nextclick.offline.evaluation.evaluator import build_seeded_settings
from nextclick.offline.evaluation.results import Evaluation, ModelResult, ModelRun
from nextclick.offline.evaluation.targets import EvaluationTargets, build_slice_masks
from nextclick.offline.manifest import build_manifest, get_input_names
from nextclick.offline.outputs import write_json_lines
from nextclick.offline.replay.timeline import build_timeline
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import Settings
from nextclick.terminal import track_click_progress
from nextclick_simulator.datasets import read_inputs
from nextclick_simulator.metrics import DEPTH, MISS
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError
from nextclick_streams.events import CLICK_TYPES, SessionPrefix


@dataclass(frozen=True)
class _ReplayTask(Task):
    protocol: Any = "replay"
    goal: Any = "view"
    is_per_click = True

    def __post_init__(self) -> None:
        pass


class _RankRecorder:
    """A runtime for one model and seed, with the rank that it gave each click."""

    def __init__(self, settings: Settings) -> None:
        self.runtime, self.ranks = EmbeddedRuntime(settings), array("h")
        self.on_prefixes: Callable[[Sequence[SessionPrefix]], None] = lambda prefixes: None
        self.runtime.worker.monitor.on_scored = self._record_ranks

    def _record_ranks(
        self, prefixes: Sequence[SessionPrefix], ranks: list[int], baseline_ranks: list[int]
    ) -> None:
        self.ranks.extend(MISS if rank > DEPTH else rank for rank in ranks)
        self.on_prefixes(prefixes)


class _TargetCollector:
    """Collects the per-click values that slices and confidence intervals need."""

    def __init__(self) -> None:
        self._sessions: dict[str, int] = {}
        self._columns, self.timestamps = array("i"), array("q")

    def add_prefixes(self, prefixes: Sequence[SessionPrefix]) -> None:
        self.timestamps.extend(prefix.click.timestamp for prefix in prefixes)
        for prefix in prefixes:
            session = self._sessions.setdefault(prefix.id.rpartition("-")[0], len(self._sessions))
            repeat = prefix.click.item_id in prefix.items[:-1]
            self._columns.extend((session, prefix.position - 1, repeat, CLICK_TYPES.index(prefix.click.type)))

    def build_targets(self, scored_mask: np.ndarray) -> EvaluationTargets:
        sessions, prefix_lengths, repeats, types = (
            np.array(self._columns, np.int64).reshape(-1, 4)[scored_mask].T
        )
        slices = build_slice_masks(prefix_lengths, repeats > 0, np.eye(len(CLICK_TYPES), dtype=bool)[types])
        slices = {name: mask for name, mask in slices.items() if mask.any()}
        return EvaluationTargets(
            np.arange(len(prefix_lengths)),
            sessions,
            np.zeros_like(prefix_lengths),
            ["all"],
            slices,
            len(prefix_lengths),
        )


def compare_replays(
    paths: Sequence[Path],
    items: Path | None,
    settings_by_name: Mapping[str, Settings],
    seed_count: int = 1,
    output_file: BinaryIO | None = None,
    report_progress: Callable[[str], None] = lambda message: None,
) -> Evaluation:
    """Replay `paths` through every model from an empty state.

    A click is a target only if no model's rules exclude it.
    """
    first = next(iter(settings_by_name.values()))
    if any((other.input, other.gap_ms) != (first.input, first.gap_ms) for other in settings_by_name.values()):
        raise UserError(
            "Models in one replay must share `input` and `session_gap`. Set those for all of them."
        )
    recorders_by_name = {
        name: list(map(_RankRecorder, build_seeded_settings(settings, seed_count)))
        for name, settings in settings_by_name.items()
    }
    all_recorders, collector = (
        [recorder for recorders in recorders_by_name.values() for recorder in recorders],
        _TargetCollector(),
    )
    all_recorders[0].on_prefixes = collector.add_prefixes
    source, entries = read_inputs(paths, items, first.input)
    for warning in source.report.get_warnings():
        report_progress(warning)
    streams = []
    for recorder, chunks in zip(all_recorders, tee(source.iter_chunks(), len(all_recorders)), strict=True):
        if entries:
            recorder.runtime.worker.catalog.replace_entries(entries)
        recorder.runtime.worker.engine.validate_settings()
        streams.append(recorder.runtime.process_stream(chunks, close=False))

    started = time.perf_counter()
    with track_click_progress("Replaying", source.total) as advance:
        for batches in zip(*streams, strict=True):
            if output_file:
                write_json_lines(output_file, list(chain.from_iterable(batches[::seed_count])))
            advance(len(batches[0]))
    seconds = (time.perf_counter() - started) / len(all_recorders)

    scored_mask = np.all([np.array(recorder.ranks) >= 0 for recorder in all_recorders], axis=0)
    if not scored_mask.any():
        raise UserError("There is nothing to compare on: no session has a second click to predict.")
    public_settings = {name: settings.to_public_dict() for name, settings in settings_by_name.items()}
    evaluation = Evaluation(
        task=_ReplayTask(),
        targets=collector.build_targets(scored_mask),
        models={
            name: ModelResult(
                [
                    ModelRun(np.array(recorder.ranks)[scored_mask], [], {}, 0.0, seconds)
                    for recorder in recorders
                ]
            )
            for name, recorders in recorders_by_name.items()
        },
        k=min(settings.k for settings in settings_by_name.values()),
        seed=first.seed,
        data=get_input_names(paths, items) | {"clicks": source.total},
        read_report=msgspec.to_builtins(source.report),
        manifest=build_manifest(source.digest, items, public_settings),
    )
    over_time = build_timeline(
        np.array(collector.timestamps)[scored_mask],
        {name: [run.ranks for run in model.runs] for name, model in evaluation.models.items()},
        evaluation.headline_metrics,
        all_recorders[0].runtime.learner.mining.drift.alerts,
    )
    return replace(evaluation, over_time=over_time)
