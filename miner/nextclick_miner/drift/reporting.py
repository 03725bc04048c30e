"""Builds an alert from a detection: periods, display names, examples, contributing items and conversion."""

import hashlib
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from nextclick_miner.drift.alerts import CHART_POINTS, Alert, AlertRecord, Chart, Conversion, Driver
from nextclick_miner.drift.attribute import AttributeTracker
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.formatting import format_title_and_summary
from nextclick_miner.drift.likelihood import MIN_BASELINE
from nextclick_miner.drift.metadata import Describer, to_value_tuple
from nextclick_miner.drift.recent import RecentSessions
from nextclick_miner.drift.views import ViewLog

_MAX_EXAMPLES = _MAX_DRIVERS = 5


class AlertBuilder:
    def __init__(self, recent: RecentSessions, items: ViewLog) -> None:
        self.describer: Describer | None = None
        self._recent, self._items = recent, items

    def build_detection_record(self, detection: Detection, tracker: AttributeTracker) -> AlertRecord:
        recent, is_value = self._recent, detection.kind == "value"
        tested = detection.before, detection.after
        if is_value and not detection.seasonal:
            detection = self._convert_to_view_fractions(detection, tracker.views)
        occurrences = tracker.find_occurrences(detection.kind, detection.edges)
        affected_sessions = occurrences[slice(*np.searchsorted(occurrences, detection.affected_span))]
        examples = [
            session
            for session in affected_sessions[-_MAX_EXAMPLES:].tolist()
            if recent.get_session_id(session)
        ]
        since, start, now = map(recent.get_timestamp, (detection.since, detection.start, detection.at))
        alert = Alert(
            id="",
            kind=detection.kind,
            timestamp=now,
            start=start,
            direction=detection.direction,
            before=detection.before,
            after=detection.after,
            summary="",
            before_period=(since, start),
            after_period=(start, now),
            attribute=detection.attribute,
            value=detection.edges[0][0] if is_value else None,
            edges=None if is_value else detection.edges,
            names=self.get_display_names(detection.attribute, detection.values),
            items=self._find_drivers(detection, occurrences),
            conversion=self._compute_conversion(detection, affected_sessions),
            examples=list(map(recent.get_session_id, examples)),
        )
        oldest_example = recent.get_timestamp(examples[0]) if examples else 0
        chart = self._build_chart(detection, tracker.views, occurrences)
        return AlertRecord(
            _finalize_alert(alert), detection.at, detection.start, oldest_example, tested, chart
        )

    def build_rename_record(self, attribute: str, old: str, new: str, fraction: float) -> AlertRecord:
        at = self._recent.next - 1
        now = self._recent.get_timestamp(at)
        alert = Alert(
            id="",
            kind="rename",
            timestamp=now,
            start=now,
            direction=None,
            before=fraction,
            after=fraction,
            summary="",
            attribute=attribute,
            value=new,
            former_value=old,
            names=self.get_display_names(attribute, [new]),
        )
        return AlertRecord(_finalize_alert(alert), at, at)

    def get_display_names(self, attribute: str, values: Iterable[str]) -> dict[str, str]:
        if self.describer is None:
            return {}
        named = ((value, self.describer.get_value_name(attribute, value)) for value in sorted(values))
        return {value: name for value, name in named if name != value}

    def _build_chart(self, detection: Detection, views: ViewLog, occurrences: np.ndarray) -> Chart:
        """Return the subject's fraction over time, which outlives the history."""
        recent, chart = self._recent, []
        first = max(detection.since, recent.first, views.floor)
        cuts = first, max(detection.start, first), detection.at + 1
        bounds = np.unique([np.linspace(*span, CHART_POINTS + 1, dtype=np.int64) for span in pairwise(cuts)])
        label_index = views.labels.indices.get(detection.edges[0][0]) if detection.kind == "value" else None
        for start, stop in pairwise(bounds.tolist()):
            if label_index is None:
                fraction = np.diff(np.searchsorted(occurrences, [start, stop]))[0] / (stop - start)
            else:
                click_count = max(recent.clicks[recent.get_rows(start, stop)].sum(), 1)
                fraction = views.count_views(start, stop)[label_index] / click_count
            chart.append((recent.get_timestamp((start + stop) // 2), float(fraction)))
        return chart

    def _convert_to_view_fractions(self, detection: Detection, log: ViewLog) -> Detection:
        """Replace the test's session-weighted fractions with fractions of views, if `log` covers the periods."""
        since, label_index = max(detection.since, log.floor), log.labels.indices.get(detection.edges[0][0])
        if label_index is None or detection.start - since < MIN_BASELINE:
            return detection
        before, after = (
            float(fractions[label_index]) for fractions in self._compute_view_fractions(log, since, detection)
        )
        if (after > before) != (detection.direction == "up"):
            return detection
        return detection._replace(since=since, before=before, after=after)

    def _compute_view_fractions(
        self, log: ViewLog, since: int, detection: Detection, only: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Return each label's fraction of views before and after the change point."""
        spans = (since, detection.start), (detection.start, detection.at + 1)
        return [
            log.count_views(*span, only) / max(self._recent.clicks[self._recent.get_rows(*span)].sum(), 1)
            for span in spans
        ]

    def _find_drivers(self, detection: Detection, occurrences: np.ndarray) -> list[Driver]:
        """Return the items with a value of `detection` whose views changed most in the `occurrences` sessions."""
        since = max(detection.since, self._items.floor)
        if self.describer is None or since >= detection.start:
            return []
        sign = 1 if detection.direction == "up" else -1
        within = self._compute_view_fractions(self._items, since, detection, occurrences)
        before, after = self._compute_view_fractions(self._items, since, detection)
        gain = np.minimum(sign * (within[1] - within[0]), sign * (after - before))
        changed_items = np.flatnonzero(gain > 0)
        changed_items = changed_items[np.argsort(-gain[changed_items], kind="stable")].tolist()
        ids = [self._items.labels.names[label_index] for label_index in changed_items]
        values = self.describer.get_values(detection.attribute, ids)
        matching = [
            index
            for index, value in enumerate(values)
            if not detection.values.isdisjoint(to_value_tuple(value))
        ]
        return [
            Driver(
                ids[index],
                self.describer.get_item_name(ids[index]),
                float(before[changed_items[index]]),
                float(after[changed_items[index]]),
            )
            for index in matching[:_MAX_DRIVERS]
        ]

    def _compute_conversion(self, detection: Detection, affected_sessions: np.ndarray) -> Conversion | None:
        recent = self._recent
        overall = recent.bought[recent.get_rows(*detection.affected_span)]
        if not len(affected_sessions) or not overall.any():
            return None
        return Conversion(
            len(affected_sessions),
            float(recent.bought[affected_sessions - recent.first].mean()),
            float(overall.mean()),
        )


def build_signal_record(
    name: str,
    at: int,
    periods: tuple[tuple[int, int], tuple[int, int]],
    before: float,
    after: float,
    chart: Chart | None = None,
) -> AlertRecord:
    alert = Alert(
        id="",
        kind=name,
        timestamp=periods[1][1],
        start=periods[1][0],
        direction="up" if after > before else "down",
        before=float(before),
        after=float(after),
        summary="",
        before_period=periods[0],
        after_period=periods[1],
    )
    return AlertRecord(_finalize_alert(alert), at, at, chart=chart or [])


def _finalize_alert(alert: Alert) -> Alert:
    if alert.before_period and alert.before_period[0] >= alert.before_period[1]:
        alert.before_period = None  # its sessions' times are no longer stored
    alert.title, alert.summary = format_title_and_summary(alert)
    # Deterministic for a given stream, so that consumers can deduplicate alerts.
    alert.id = f"{alert.timestamp}-{hashlib.blake2b(alert.summary.encode(), digest_size=6).hexdigest()}"
    return alert
