"""Groups detections by cause: each one either raises a new alert or is attached to an existing one."""

from collections.abc import Mapping, Sequence

import numpy as np

from nextclick_miner.clock import DAY
from nextclick_miner.drift.alerts import Alert, AlertRecord
from nextclick_miner.drift.attribute import AttributeTracker
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.kinds import KINDS
from nextclick_miner.drift.recent import RecentSessions
from nextclick_miner.graphlets.shapes import Edges

# After this many concurrent alerts in one direction, further detections are attached to that burst.
MAX_BURST_ALERTS = 3
_BURST_SESSIONS = 10_000
# A rare related pattern may first occur this many sessions after the cause.
_MAX_LAG_SESSIONS = 5_000
_KIND_NAMES = [kind.name for kind in KINDS]


def get_priority_key(detection: Detection) -> tuple[object, ...]:
    """Return a sort key: by session, then values first, then by descending likelihood ratio and edge count."""
    strength = -round(detection.nats, 6), -len(detection.edges)
    kind = detection.kind != "value", _KIND_NAMES.index(detection.kind)
    return detection.at, *kind, *strength, detection.attribute, detection.edges


def get_alert_edges(alert: Alert) -> Edges:
    return alert.edges or [(alert.value or "", alert.value or "")]


def find_parent_alert(
    detection: Detection,
    records: Sequence[AlertRecord],
    trackers: Mapping[str, AttributeTracker],
    recent: RecentSessions,
) -> AlertRecord | None:
    delay, start_ms = detection.at - detection.start, recent.get_timestamp(detection.start)
    sessions = trackers[detection.attribute].find_occurrences(detection.kind, detection.edges)
    sessions = sessions[slice(*np.searchsorted(sessions, detection.affected_span))]

    burst, reversed_at = [], -1
    for earlier in reversed(records):
        alert, gap = earlier.alert, detection.start - earlier.at
        if gap > max(_MAX_LAG_SESSIONS + 2 * delay, _BURST_SESSIONS):
            break
        tracker = trackers.get(alert.attribute or "")
        if alert.kind not in _KIND_NAMES or tracker is None or earlier.at <= reversed_at:
            continue
        values = {value for edge in get_alert_edges(alert) for value in edge}
        shared = len(detection.values & values) if alert.attribute == detection.attribute else 0
        # The same subject, or an overlap too large to be chance.
        related = shared > 1 or shared == len(values) == len(detection.values)
        if alert.direction != detection.direction:
            if related:  # a reversal closes the alerts that precede it
                reversed_at = max(reversed_at, earlier.start)
            elif gap <= delay and _is_displaced_by(detection, earlier):
                return earlier
            continue
        within_lag = gap <= _MAX_LAG_SESSIONS + 2 * delay
        if detection.kind == "value" and alert.attribute == detection.attribute:
            # If a step or pattern explained this change, the detection would refer to that subject.
            if related and gap <= delay:
                return earlier
        elif alert.kind == "value" and shared:
            if within_lag and not detection.is_significant(
                _compute_ratio(*earlier.tested), 1.0, fraction=0.5
            ):
                return earlier
        elif (shared and gap <= delay) or (
            within_lag
            and (
                related
                or _is_mostly_subset(
                    detection, sessions, tracker.find_occurrences(alert.kind, get_alert_edges(alert))
                )
            )
        ):
            return earlier
        near = earlier.start - _BURST_SESSIONS <= detection.start <= earlier.at + _BURST_SESSIONS
        same_kind = (alert.kind == "value") == (detection.kind == "value")
        if near and same_kind and alert.start - DAY <= start_ms <= alert.timestamp + DAY:
            burst.append(earlier)
    return burst[0] if len(burst) >= MAX_BURST_ALERTS else None


def is_repeated_signal(alert: Alert, records: Sequence[AlertRecord]) -> bool:
    """Return whether `alert` continues the signal's last reported change in the same direction."""
    last = next((earlier.alert for earlier in reversed(records) if earlier.alert.kind == alert.kind), None)
    # Traffic is compared with the previous two days, so a sustained surge is detected for that long.
    duration_ms = 2 * DAY if alert.kind == "traffic" else DAY
    return last is not None and last.direction == alert.direction and alert.start - last.start < duration_ms


def _compute_ratio(before: float, after: float) -> float:
    return max(after, 1e-9) / max(before, 1e-9)


def _is_displaced_by(detection: Detection, record: AlertRecord) -> bool:
    """Return whether a value's increase in `record` explains `detection`, given that fractions sum to 1."""
    alert, (before, after) = record.alert, record.tested
    if alert.kind != "value" or alert.attribute != detection.attribute or alert.value in detection.values:
        return False
    return after > before and not detection.is_significant(
        _compute_ratio(1 - before, 1 - after), 1.0, fraction=0.5
    )


def _is_mostly_subset(detection: Detection, sessions: np.ndarray, others: np.ndarray) -> bool:
    """Return whether the overlap of `sessions` with `others` is at least halfway from chance level to 1."""
    start, stop = detection.affected_span
    by_chance = np.diff(np.searchsorted(others, [start, stop]))[0] / (stop - start)
    return 2 * np.isin(sessions, others).sum() >= max(len(sessions), 1) * (1 + by_chance)
