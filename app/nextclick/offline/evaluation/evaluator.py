"""Runs models through an evaluation protocol, using the production learner and serving worker."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace
from numpy.typing import NDArray

from nextclick.catalog.catalog import Catalog
from nextclick.offline.evaluation.list_metrics import ItemAttributeTable, ListMetrics
from nextclick.offline.evaluation.requests import build_requests, encode_responses
from nextclick.offline.evaluation.results import Evaluation, ModelResult, ModelRun
from nextclick.offline.evaluation.targets import EvaluationTargets
from nextclick.offline.manifest import build_manifest, get_input_names
from nextclick.offline.sessionizing import iter_row_prefixes, sessionize_frame
from nextclick.roles.learner import compute_batch_size
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.serving.engine import RecommendationEngine
from nextclick.serving.item_list import ItemList
from nextclick.serving.request import RecommendationRequest
from nextclick.settings import Settings
from nextclick.settings.rules import Rules
from nextclick_online_model.plugins.loading import get_plugin_class
from nextclick_online_model.plugins.session_model import SessionModel
from nextclick_simulator.datasets import read_inputs
from nextclick_simulator.metrics_lists import compute_pattern_density
from nextclick_simulator.protocols import ClickLog, EvaluationRound
from nextclick_simulator.subsets import ClickSubset, EvaluationQueries, IntArray
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError
from nextclick_streams.events import SessionPrefix
from nextclick_streams.readers import convert_to_clicks

ProgressCallback = Callable[[str], None]
RecommendFunction = Callable[[IntArray], list[ItemList]]
# Bounds the memory of one batch of responses.
ITEMS_PER_CALL = 160_000
MAX_SEEDS = 100


class Evaluator:
    """Reads the input files once, for any number of runs on the same targets."""

    def __init__(
        self,
        paths: Sequence[Path],
        items: Path | None,
        settings: Settings,
        task: Task,
        report_progress: ProgressCallback,
    ) -> None:
        """`settings` determine how `paths` are parsed, and which attributes the list metrics use."""
        self.task, self._report_progress, self._items = task, report_progress, items
        self._source, self._entries = read_inputs(paths, items, settings.input)
        for warning in self._source.report.get_warnings():
            report_progress(warning)
        catalog = Catalog(settings.catalog)
        catalog.upsert_entries(self._entries)
        log = ClickLog(sessionize_frame(self._source.collect_frame(), settings, catalog))
        self._rounds = log.build_rounds(task)
        self._targets = EvaluationTargets.from_rounds(self._rounds, task)
        self._data = get_input_names(paths, items) | {"clicks": len(log.frame)}
        _update_catalog_from_clicks(catalog, log.frame)
        self._table = ItemAttributeTable(log.item_ids.tolist(), catalog)

    def evaluate_model(
        self, name: str, runtime: EmbeddedRuntime, output_file: BinaryIO | None = None
    ) -> ModelRun:
        """Train and test `runtime` on each round. Write every response to `output_file`, in input order."""
        # An item that is unavailable now was available when it was clicked.
        runtime.worker.catalog.upsert_entries(replace(entry, available=True) for entry in self._entries)
        engine = RecommendationEngine(self._get_test_settings(runtime.settings), runtime.worker.catalog)
        k = runtime.settings.k
        by_period = self.task.protocol == "periods"
        plugin = get_plugin_class(runtime.settings.model.name)
        is_padded = plugin is not None and issubclass(plugin, SessionModel)
        metrics, ranks, fit_seconds, test_seconds = list[ListMetrics](), [], 0.0, 0.0
        for round_number, round_ in enumerate(self._rounds, 1):
            progress_label = (
                f"{name}, {round_number} of {len(self._rounds)}" if len(self._rounds) > 1 else name
            )
            self._report_progress(
                f"{progress_label}: learning {len(round_.learn):,} clicks, for {len(round_.test.clicks):,} targets"
            )
            started = time.perf_counter()
            recommend: RecommendFunction = partial(self._recommend_frozen, engine, runtime, round_.test)
            if self.task.is_streaming:
                recommend = self._replay_queries(engine, runtime, round_)
            elif self.task.is_daily:
                _learn_online(runtime, round_.learn, round_.until)
            else:
                _fit_offline(runtime, round_.learn, progress_label, self._report_progress)
            fitted = time.perf_counter()
            if by_period or not metrics:
                metrics.append(ListMetrics(self._table, k, self.task.is_per_click, is_padded))
            ranks += self._rank_test_targets(
                recommend, k, round_.test, metrics[-1], f"{name}@{round_number}", output_file
            )
            fit_seconds += fitted - started
            test_seconds += time.perf_counter() - fitted
        runtime.worker.catalog.upsert_entries(entry for entry in self._entries if entry.available is False)
        means = [period.compute_means() for period in metrics]
        padded_ranks = [batch for period in metrics for batch in period.padded_ranks]
        return ModelRun(
            np.concatenate(ranks),
            means,
            _summarize_patterns(runtime),
            fit_seconds,
            test_seconds,
            np.concatenate(padded_ranks) if is_padded else None,
        )

    def build_evaluation(
        self, settings_by_name: Mapping[str, Settings], runs: Mapping[str, list[ModelRun]]
    ) -> Evaluation:
        public_settings = {
            name: self._get_test_settings(settings).to_public_dict()
            for name, settings in settings_by_name.items()
        }
        run_manifest = build_manifest(self._source.digest, self._items, public_settings)
        return Evaluation(
            task=self.task,
            targets=self._targets,
            models={name: ModelResult(model_runs) for name, model_runs in runs.items()},
            k=min(settings.k for settings in settings_by_name.values()),
            seed=next(iter(settings_by_name.values())).seed,
            data=self._data,
            read_report=msgspec.to_builtins(self._source.report),
            manifest=run_manifest | {"task": msgspec.to_builtins(self.task)},
        )

    def _get_test_settings(self, settings: Settings) -> Settings:
        rules = Rules(exclude=self.task.exclude, explore=0)
        return replace(settings, rules=rules, variants={}, campaigns={}, placement=None)

    def _recommend_frozen(
        self,
        engine: RecommendationEngine,
        runtime: EmbeddedRuntime,
        test: EvaluationQueries,
        query_indices: IntArray,
    ) -> list[ItemList]:
        requests = build_requests(
            test, query_indices, self.task, runtime.worker.sessionizer, runtime.settings.k
        )
        return engine.rank_batch(runtime.learner.version, requests)

    def _replay_queries(
        self, engine: RecommendationEngine, runtime: EmbeddedRuntime, round_: EvaluationRound
    ) -> RecommendFunction:
        """Learn `round_` as a replay does, and answer each query before its batch is learned."""
        test, responses = round_.test, dict[int, ItemList]()
        query_rows = test.part.frame["row"].gather(test.part.offsets[test.sessions] + test.lengths - 1)
        query_by_row = {row: index for index, row in enumerate(query_rows)}
        request = RecommendationRequest(k=runtime.settings.k, goal=self.task.goal)
        for rows, prefixes in _iter_learned_batches(runtime, round_.learn):
            contexts = {
                query_by_row[row]: prefix
                for row, prefix in zip(rows, prefixes, strict=True)
                if row in query_by_row
            }
            if contexts:
                batch = engine.rank_batch(
                    runtime.learner.version, [(request, context) for context in contexts.values()]
                )
                responses.update(zip(contexts, batch, strict=True))
        runtime.learner.learn_sessions(runtime.worker.sessionizer.close_all_sessions())
        return lambda query_indices: [responses[index] for index in query_indices.tolist()]

    def _rank_test_targets(
        self,
        recommend: RecommendFunction,
        k: int,
        test: EvaluationQueries,
        metrics: ListMetrics,
        label: str,
        output_file: BinaryIO | None,
    ) -> list[NDArray[np.int16]]:
        # A query without a target is needed only if its response is written.
        requested_indices = np.arange(len(test.sessions)) if output_file else np.unique(test.query_indices)
        ranks, lines = [], list[tuple[int, bytes]]()
        step = ITEMS_PER_CALL // k
        for start in range(0, len(requested_indices), step):
            query_indices = requested_indices[start : start + step]
            responses = recommend(query_indices)
            ranks.append(metrics.add_responses(test, query_indices, responses))
            if output_file:
                lines += encode_responses(test, query_indices, responses, label)
        if output_file:
            output_file.writelines(line for _, line in sorted(lines))
        return ranks


def build_seeded_settings(settings: Settings, seed_count: int) -> list[Settings]:
    if not 1 <= seed_count <= MAX_SEEDS:
        raise UserError(f"--seeds is {seed_count}. Give 1 to {MAX_SEEDS}.")
    return [replace(settings, seed=(settings.seed + offset) % 2**32) for offset in range(seed_count)]


def _fit_offline(
    runtime: EmbeddedRuntime, part: ClickSubset, progress_label: str, report_progress: ProgressCallback
) -> None:
    """Fit on the sessions that the protocol defines. The sessionizer only supplies each visitor's history."""
    _update_catalog_from_clicks(runtime.worker.catalog, part.frame)
    sessions = part.to_sessions()
    if any(part.visitor_ids):
        annotated = part.frame.with_columns(number=part.sessions, first=part.positions == 1)
        time_ordered = annotated.sort("row")
        prefixes = iter_row_prefixes(runtime.worker.sessionizer, time_ordered)
        for prefix, session_index, first in zip(
            prefixes, time_ordered["number"], time_ordered["first"], strict=True
        ):
            if first and prefix:
                sessions[session_index].history = prefix.history
        runtime.worker.sessionizer.close_all_sessions()
    runtime.learner.fit(sessions, lambda message: report_progress(f"{progress_label}: {message}"))


def _learn_online(runtime: EmbeddedRuntime, part: ClickSubset, until: int) -> None:
    for _ in _iter_learned_batches(runtime, part):
        pass
    runtime.learner.learn_sessions(runtime.worker.sessionizer.advance_time(until), watermark=until)


def _iter_learned_batches(
    runtime: EmbeddedRuntime, part: ClickSubset
) -> Iterator[tuple[list[int], list[SessionPrefix]]]:
    """Learn `part` in the batches that a replay uses. Yield each batch's rows and prefixes before it is learned."""
    # The clicks are deduplicated already, so each must produce a prefix.
    frame = part.frame.sort("row").with_columns(
        event_id=pl.lit(None, pl.String), order_id=pl.lit(None, pl.String)
    )
    clicks, rows, start = convert_to_clicks(frame), frame["row"].to_list(), 0
    while batch := clicks[start : start + compute_batch_size(runtime.worker.sessionizer.counters["clicks"])]:
        sessions = runtime.worker.sessionizer.add_events(batch)
        yield rows[start : start + len(batch)], sessions.prefixes
        runtime.worker.catalog.update_from_clicks(batch)
        runtime.learner.learn_sessions(sessions.closed, watermark=runtime.worker.sessionizer.stream_time)
        start += len(batch)


def _update_catalog_from_clicks(catalog: Catalog, frame: pl.DataFrame) -> None:
    for clicks in frame.filter(pl.col("attributes").is_not_null()).sort("row").iter_slices():
        catalog.update_from_clicks(convert_to_clicks(clicks))


def _summarize_patterns(runtime: EmbeddedRuntime) -> dict[str, dict[str, float | None]]:
    miner = runtime.learner.mining.miner
    tables = {attribute: miner.get_compact_patterns(attribute) for attribute in miner.attributes}
    return {
        attribute: {
            "compact": len(table.nodes),
            "density": compute_pattern_density(table.nodes, table.adjacency),
        }
        for attribute, table in tables.items()
    }
