"""Streams clicks through a runtime, and accumulates the metrics of that run."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from nextclick.http.dashboard import render_saved_dashboard
from nextclick.offline.manifest import build_manifest
from nextclick.offline.outputs import write_json, write_json_lines
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.terminal import track_click_progress
from nextclick_simulator.accumulator import AccuracyAccumulator
from nextclick_streams.events import Click, SessionPrefix

REPORT_FORMAT = 1
_TRAFFIC_NOTES = {
    "misdated": "Clicks dated over a day after everyone else's, which did not move the clock",
    "robot_sessions": "Sessions too long or too fast for a person, which were answered and not learned",
    "repeated_clicks": "Clicks that were answered and not learned, because they had been learned before",
}

LabelledChunks = Iterable[tuple[list[Click], list[str] | None]]


class ReplayRunner:
    """Keeps its own metrics, because a restored runtime's monitor also includes earlier runs."""

    def __init__(self, runtime: EmbeddedRuntime) -> None:
        self.runtime = runtime
        self.scores, self.test_scores = AccuracyAccumulator(), AccuracyAccumulator()
        self.seconds = 0.0
        self.skipped_count = 0
        self.notes: list[str] = []
        self._initial_counters = self._get_counters()
        self._test_click_keys: set[object] = set()
        self._initial_alert_ids = {alert.id for alert in runtime.learner.mining.drift.alerts}
        runtime.worker.monitor.on_scored = self._record_ranks

    def process_chunks(
        self,
        chunks: LabelledChunks,
        total: int,
        output_file: BinaryIO | None,
        after_batch: Callable[[int], None] = lambda clicks: None,
    ) -> None:
        started = time.perf_counter()
        with track_click_progress("Replaying", total) as advance:
            for batch in self.runtime.iter_batches(self._record_test_clicks(chunks)):
                recommendations = self.runtime.process_clicks(batch)
                if output_file:
                    write_json_lines(output_file, recommendations)
                advance(len(batch))
                after_batch(len(batch))
        self.runtime.close_sessions()
        self.seconds = time.perf_counter() - started

    def write_reports(
        self,
        files: Mapping[str, BinaryIO],
        data_hash: str,
        items: Path | None = None,
        read_report: object = None,
    ) -> dict[str, Any]:
        """Write the `--report` and `--html` entries of `files`, if present, and return the report."""
        report = self._build_report() | {"input": read_report}
        if "--report" in files:
            settings = self.runtime.settings.to_public_dict()
            over_time = self.scores.compute_timelines(self.runtime.worker.monitor.metrics)
            write_json(
                files["--report"],
                report | {"manifest": build_manifest(data_hash, items, settings), "over_time": over_time},
            )
        if "--html" in files:
            self.runtime.learner.training.flush_updates()
            files["--html"].write(render_saved_dashboard(self.runtime))
        for file in files.values():
            file.flush()  # Detect a full disk before the state is saved.
        return report

    def _build_report(self) -> dict[str, Any]:
        """Return the report. Every field except `seconds` is determined by the input, settings and state."""
        runtime, names = self.runtime, self.runtime.worker.monitor.metrics
        alerts = [
            alert for alert in runtime.learner.mining.drift.alerts if alert.id not in self._initial_alert_ids
        ]
        return {
            "format": REPORT_FORMAT,
            "model": runtime.settings.model.name,
            **self.scores.compute_totals(names),
            "test": self.test_scores.compute_totals(names) if self.test_scores.clicks else None,
            "patterns": {
                name: len(runtime.learner.mining.miner.get_compact_patterns(name).nodes)
                for name in runtime.learner.mining.miner.attributes
            },
            "alerts": msgspec.to_builtins(alerts),
            "sessionizer": dict(runtime.worker.sessionizer.counters),
            "learner": dict(runtime.learner.counters),
            "skipped_clicks": self.skipped_count,
            "notes": [*self.notes, *self._build_traffic_notes(), *runtime.worker.catalog.notes],
            "seconds": self.seconds,
        }

    def _get_counters(self) -> Counter[str]:
        return Counter(self.runtime.worker.sessionizer.counters | self.runtime.learner.counters)

    def _build_traffic_notes(self) -> list[str]:
        counts = self._get_counters() - self._initial_counters
        return [f"{note}: {counts[name]:,}." for name, note in _TRAFFIC_NOTES.items() if counts[name]]

    def _record_test_clicks(self, chunks: LabelledChunks) -> Iterator[list[Click]]:
        for clicks, splits in chunks:
            if splits:
                labelled = zip(clicks, splits, strict=True)
                self._test_click_keys.update(
                    _get_click_key(click) for click, split in labelled if split == "test"
                )
            yield clicks

    def _record_ranks(
        self, prefixes: Sequence[SessionPrefix], ranks: list[int], baseline_ranks: list[int]
    ) -> None:
        self.scores.add_ranks(prefixes, ranks, baseline_ranks)
        if test_keys := self._test_click_keys:
            test_rows = [
                row
                for row in zip(prefixes, ranks, baseline_ranks, strict=True)
                if _get_click_key(row[0].click) in test_keys
            ]
            if test_rows:
                self.test_scores.add_ranks(*zip(*test_rows, strict=True))


def _get_click_key(click: Click) -> object:
    return click.session_id or click.visitor_id, click.timestamp
