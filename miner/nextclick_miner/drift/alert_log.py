"""The alert history, and the grouping of new detections into it."""

from collections.abc import Collection, Mapping
from itertools import groupby

from msgspec import structs

from nextclick_miner.drift.alerts import Alert, AlertRecord, Related
from nextclick_miner.drift.attribute import AttributeTracker
from nextclick_miner.drift.causes import find_most_specific
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.grouping import (
    find_parent_alert,
    get_alert_edges,
    get_priority_key,
    is_repeated_signal,
)
from nextclick_miner.drift.recent import RecentSessions
from nextclick_miner.drift.reporting import AlertBuilder

_MAX_RELATED = 10
# Renames within this many sessions are grouped as one catalogue update.
_RENAME_GROUP_SESSIONS = 2_000


class AlertLog:
    def __init__(self, max_alerts: int, recent: RecentSessions, builder: AlertBuilder) -> None:
        self.records: list[AlertRecord] = []
        self._max_alerts, self._recent, self._builder = max_alerts, recent, builder

    def record_detections(
        self, detections: list[Detection], shifts: list[AlertRecord], trackers: Mapping[str, AttributeTracker]
    ) -> list[Alert]:
        """Record `detections` and `shifts`. Return a copy of each new alert as of the session that raised it."""
        specific = (find_most_specific(detection, trackers[detection.attribute]) for detection in detections)
        events: list[AlertRecord | Detection] = [*shifts, *sorted(specific, key=get_priority_key)]
        events.sort(key=lambda event: event.at)
        alerts = []
        for _, simultaneous in groupby(events, key=lambda event: event.at):
            record_count = len(self.records)
            for event in simultaneous:
                if isinstance(event, AlertRecord):
                    self.records += [] if is_repeated_signal(event.alert, self.records) else [event]
                elif earlier := find_parent_alert(event, self.records, trackers, self._recent):
                    self._attach_detection(earlier.alert, event)
                else:
                    self.records.append(
                        self._builder.build_detection_record(event, trackers[event.attribute])
                    )
            alerts += self._collect_new_alerts(record_count)
        return alerts

    def record_renames(
        self, attribute: str, renames: Mapping[str, str], fractions: Mapping[str, float]
    ) -> list[Alert]:
        """Record one alert, for the most viewed of `renames`. `fractions` is keyed by new name."""
        record_count = len(self.records)
        for old, new in sorted(renames.items(), key=lambda pair: -fractions[pair[1]]):
            last = self.records[-1] if self.records else None
            if last and last.alert.kind == "rename" and self._recent.next - last.at < _RENAME_GROUP_SESSIONS:
                last.alert.related_count += 1
            else:
                self.records.append(self._builder.build_rename_record(attribute, old, new, fractions[new]))
        return self._collect_new_alerts(record_count)

    def delete_sessions(self, session_ids: Collection[str]) -> bool:
        affected = [
            record.alert
            for record in self.records
            if any(map(session_ids.__contains__, record.alert.examples))
        ]
        for alert in affected:
            alert.examples = [example for example in alert.examples if example not in session_ids]
        return bool(affected)

    def expire_examples(self, before_ms: int) -> None:
        for record in self.records:
            if record.oldest_example < before_ms:
                record.alert.examples = []

    def _collect_new_alerts(self, record_count: int) -> list[Alert]:
        alerts = [structs.replace(record.alert) for record in self.records[record_count:]]
        del self.records[: -self._max_alerts]
        return alerts

    def _attach_detection(self, alert: Alert, detection: Detection) -> None:
        value = detection.edges[0][0] if detection.kind == "value" else None
        related = Related(
            detection.attribute, [] if value else detection.edges, detection.direction, detection.kind, value
        )
        if related in alert.related or (alert.attribute, get_alert_edges(alert)) == (
            detection.attribute,
            detection.edges,
        ):
            return
        alert.related_count += 1
        if len(alert.related) < _MAX_RELATED:
            alert.related = [*alert.related, related]
            alert.names = self._builder.get_display_names(detection.attribute, detection.values) | alert.names
