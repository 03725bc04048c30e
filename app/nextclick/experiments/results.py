"""The learner's side of experiments: routes the workers' records to their experiment, and stores the results."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from nextclick.experiments.assignment import compute_experiment_id, hash_id
from nextclick.experiments.attribution import OVERALL, ExperimentCounter, ExperimentState, ExperimentVisitor
from nextclick.experiments.counts import ExperimentCounts
from nextclick.experiments.item_statistics import ItemStatistics
from nextclick.experiments.migration import migrate_results
from nextclick.experiments.records import ExperimentRecords
from nextclick.experiments.report import mark_report_unreliable
from nextclick.experiments.totals import CountType
from nextclick.settings import Settings
from nextclick_streams.formats import read_format_version

FORMAT = 2
MAX_ARCHIVED_REPORTS = 20
# An ended experiment accepts records for this long after its successor's first click, since workers switch late.
HANDOVER_MS = 3_600_000
STATE_BLOB, ITEMS_BLOB, VISITOR_PREFIX = "results", "results/items", "results/visitor/"
_decode_visitor = msgspec.msgpack.Decoder(ExperimentVisitor).decode


class BlobReader(Protocol):
    def get_blob(self, name: str) -> bytes | None: ...
    def iter_blobs(self, prefix: str) -> Iterator[tuple[str, bytes]]: ...


class _ResultsState(Struct):
    format: int
    experiments: list[ExperimentState]
    earlier: list[dict[str, Any]]


class ExperimentResults:
    """Keeps a visitor's state for `retention` after their last event. Aggregate counts never expire."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.items = ItemStatistics()
        # The running experiment is last. Its predecessor is present until the handover ends.
        self._experiments = [self._create_counter(0)]
        self._archived_reports: list[dict[str, Any]] = []
        self._awaited_models: list[str] = []
        self._obsolete_blobs: set[str] = set()
        self._items_changed = self._is_migrated = False

    def merge_records(self, data: bytes) -> None:
        """Count a batch from `Experiment.drain_records`. Each batch must arrive once."""
        records, running = ExperimentRecords.from_bytes(data), self._experiments[-1]
        self.items.add_recommendations(records.recommended)
        self._items_changed = True
        # Records of format 1 name no experiment, and precede any change of the variants.
        experiment_id = self._experiments[0].id if records.experiment is None else records.experiment
        for experiment in self._experiments:
            if experiment.id == experiment_id:
                experiment.count_records(records)
        if experiment_id == running.id:
            self._awaited_models = records.awaited_models
        for refund in records.refunds:
            if not any(experiment.apply_refund(refund) for experiment in reversed(self._experiments)):
                running.counts.unmatched_refunds += refund.purchase_time is None

    def build_report(self) -> dict[str, Any]:
        *ended, running = self._experiments
        report = running.build_report()
        if self._awaited_models:
            report["warnings"].append(
                f"Nothing is counted until a version with the model {', '.join(self._awaited_models)} serves."
            )
        earlier = [*self._archived_reports, *(counter.build_report() for counter in ended)]
        return report | {"earlier": earlier[-MAX_ARCHIVED_REPORTS:]}

    def get_visitor_data(self, visitor_id: str) -> dict[str, Any] | None:
        """Return the state of `visitor_id` in the running experiment and under `earlier`, or None without any."""
        key = hash_id(visitor_id)
        *earlier, running = (experiment.visitors.get(key) for experiment in self._experiments)
        data = _format_visitor(running) if running else {}
        if earlier and earlier[0]:
            data["earlier"] = _format_visitor(earlier[0])
        return data or None

    def delete_visitor(self, visitor_id: str) -> list[str]:
        """Delete the state of `visitor_id`, and return the names of the blobs that can hold it."""
        key = hash_id(visitor_id)
        for experiment in self._experiments:
            experiment.remove_visitor(key)
        obsolete = [name for name in self._obsolete_blobs if name.endswith(f"/{key}")]
        return [*(_get_blob_name(experiment, key) for experiment in self._experiments), *obsolete]

    def expire_visitors(self, now: int) -> None:
        """Delete the visitors that are idle for longer than `retention` at the watermark `now`."""
        started = self._experiments[-1].counts.first_click
        if len(self._experiments) > 1 and started is not None and now - started > HANDOVER_MS:
            self._archive_experiment(self._experiments.pop(0))
        for experiment in self._experiments:
            experiment.expire_visitors(now, self._settings.retention_ms)
        self._items_changed |= self.items.advance_time(now)

    def mark_legacy_unreliable(self) -> None:
        """Flag the results if they were loaded from format 1, whose Kafka learner expired visitors too early."""
        if self._is_migrated:
            self._archived_reports = list(map(mark_report_unreliable, self._archived_reports))
            for experiment in self._experiments:
                experiment.counts.is_unreliable = experiment.has_visitors

    def get_sizes(self) -> dict[str, int]:
        return {"experiment_visitors": sum(len(experiment.visitors) for experiment in self._experiments)}

    def get_changed_blobs(
        self, full_snapshot: bool = False, store: BlobReader | None = None
    ) -> dict[str, bytes | None]:
        """Return the blobs changed since `mark_saved`, or all with `full_snapshot`. None deletes a blob.

        With `full_snapshot`, the other visitors' blobs of `store` are deleted too.
        """
        encode = msgspec.msgpack.Encoder().encode
        blobs: dict[str, bytes | None] = dict.fromkeys(self._obsolete_blobs)
        if full_snapshot and store:
            blobs |= dict.fromkeys(name for name, _ in store.iter_blobs(VISITOR_PREFIX))
        for experiment in self._experiments:
            keys: Iterable[int] = experiment.changed or ()
            if full_snapshot or experiment.changed is None:
                keys = [*keys, *experiment.visitors]
            for key in keys:
                visitor = experiment.visitors.get(key)
                blobs[_get_blob_name(experiment, key)] = encode(visitor) if visitor else None
        if full_snapshot or self._items_changed:
            blobs[ITEMS_BLOB] = encode(self.items)
        states = [experiment.state for experiment in self._experiments]
        return blobs | {STATE_BLOB: encode(_ResultsState(FORMAT, states, self._archived_reports))}

    def mark_saved(self) -> None:
        self._obsolete_blobs, self._items_changed = set(), False
        for experiment in self._experiments:
            experiment.changed = set()

    def load_state(self, store: BlobReader) -> None:
        """Restore from `store`. If the served variants differ from the stored ones, start a new experiment."""
        if not (data := store.get_blob(STATE_BLOB)):
            return
        if items := store.get_blob(ITEMS_BLOB):
            self.items = ItemStatistics.from_bytes(items)
        self._is_migrated = (
            read_format_version(data, FORMAT, "The experiment's results", msgspec.msgpack) == 1
        )
        if self._is_migrated:
            state, visitors, self._archived_reports = migrate_results(data)
            self._experiments = [ExperimentCounter(state, self.items)]
            self._experiments[0].visitors.update(visitors)
        else:
            stored = msgspec.msgpack.decode(data, type=_ResultsState)
            self._archived_reports = stored.earlier
            self._experiments = [self._load_experiment(state, store) for state in stored.experiments]
        self._apply_settings()

    def _load_experiment(self, state: ExperimentState, store: BlobReader) -> ExperimentCounter:
        experiment, prefix = ExperimentCounter(state, self.items), f"{VISITOR_PREFIX}{state.number}/"
        visitors = [
            (int(name.removeprefix(prefix)), _decode_visitor(data)) for name, data in store.iter_blobs(prefix)
        ]
        experiment.visitors = OrderedDict(sorted(visitors, key=lambda pair: pair[1].last_seen))
        experiment.changed = set()
        return experiment

    def _apply_settings(self) -> None:
        variants, next_number = self._settings.variants, self._experiments[-1].state.number + 1
        # An experiment that never started does not end its predecessor.
        experiments = [counter for counter in self._experiments if counter.has_visitors] or self._experiments[
            -1:
        ]
        if (last := experiments[-1]).id == compute_experiment_id(variants):
            counts = last.counts
            counts.shadows = {
                name: score
                for name, score in counts.shadows.items()
                if last.state.variants.get(name) == variants.get(name)
            }
            experiments[-1] = self._create_counter(last.state.number, counts)
            experiments[-1].visitors, experiments[-1].changed = last.visitors, last.changed
        else:
            experiments = [
                *filter(lambda counter: counter.has_visitors, experiments),
                self._create_counter(next_number),
            ]
        for ended in experiments[:-2]:
            self._archive_experiment(ended)
        self._experiments = experiments[-2:]

    def _create_counter(self, number: int, counts: ExperimentCounts | None = None) -> ExperimentCounter:
        settings = self._settings
        state = ExperimentState(number, settings.variants, settings.attribution, counts or ExperimentCounts())
        return ExperimentCounter(state, self.items)

    def _archive_experiment(self, experiment: ExperimentCounter) -> None:
        self._archived_reports = [*self._archived_reports, experiment.build_report()][-MAX_ARCHIVED_REPORTS:]
        if experiment.changed is not None:
            keys = experiment.changed.union(experiment.visitors)
            self._obsolete_blobs.update(_get_blob_name(experiment, key) for key in keys)


def _get_blob_name(experiment: ExperimentCounter, key: int) -> str:
    return f"{VISITOR_PREFIX}{experiment.state.number}/{key}"


def _format_visitor(visitor: ExperimentVisitor) -> dict[str, Any]:
    def format_counts(scope: str, counts: list[float]) -> dict[str, Any]:
        named = {count.name.lower(): int(counts[count]) for count in CountType if count != CountType.BUYERS}
        return named | {"revenue_by_currency": dict(visitor.spending.get(scope, {}))}

    return {
        "variant": visitor.variant,
        "last_seen": visitor.last_seen,
        **format_counts(OVERALL, visitor.overall),
        "placements": {name: format_counts(name, counts) for name, counts in visitor.placements.items()},
        "click_throughs": [
            {"timestamp": click.timestamp, "placement": click.placement}
            for click in visitor.attributions.values()
        ],
        "sales": [msgspec.structs.asdict(sale) for sale in visitor.sales],
    }
