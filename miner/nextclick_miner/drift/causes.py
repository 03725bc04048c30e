"""Finds the most specific subject that explains a change, since a new pattern also raises its steps and values."""

import numpy as np

from nextclick_miner.drift.attribute import AttributeTracker
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.detector import ChangeDetector
from nextclick_miner.drift.likelihood import MIN_OCCURRENCES
from nextclick_miner.graphlets.enumeration import MASK, UNKNOWN
from nextclick_miner.graphlets.shapes import EDGE_COUNT

# A step or pattern explains a broader change if it covers this fraction of the sessions gained or lost,
_MIN_EXPLAINED_FRACTION = 0.6
# and either changed by this much larger a ratio, or occurs in this fraction of the affected sessions.
_MIN_RELATIVE_CHANGE, _MIN_COVERAGE = 1.5, 0.8


def find_most_specific(detection: Detection, attribute: AttributeTracker) -> Detection:
    narrower = list(attribute.detectors.values())[: list(attribute.detectors).index(detection.kind)]
    since = max(detection.since, attribute.views.floor, *(detector.floor for detector in narrower))
    if not narrower or since >= detection.start:
        return detection
    bounds = [since, detection.start, detection.at + 1]
    spans = np.diff(bounds)
    wide = (
        np.diff(np.searchsorted(attribute.find_occurrences(detection.kind, detection.edges), bounds)) / spans
    )
    # Order the spans before and after the change point so that the lower rate comes first.
    rising = [0, 1] if detection.direction == "up" else [1, 0]
    wide_low, wide_high = wide[rising]
    for detector in narrower:
        keys = _find_containing_keys(detector, detection)
        counts = np.zeros((len(keys), 2), np.int32)
        detector.count_occurrences(keys, since, np.repeat([0, 1], spans), counts)
        low, high = (counts / spans).T[rising]
        explains = high - low >= _MIN_EXPLAINED_FRACTION * max(wide_high - wide_low, 1e-9)
        explains &= (high * wide_low >= _MIN_RELATIVE_CHANGE * low * wide_high) | (
            high >= _MIN_COVERAGE * wide_high
        )
        explains &= counts[:, rising[1]] >= MIN_OCCURRENCES
        if not detection.seasonal:
            explains[explains] = ~detector.seasonality.is_seasonal(keys[explains])
        if explains.any():
            rows = np.flatnonzero(explains)
            row = max(rows, key=lambda row: (high[row] - low[row], EDGE_COUNT[keys[row, MASK]]))
            before, after = (counts[row] / spans).tolist()
            if detection.seasonal and after and detection.after:
                before = after * detection.before / detection.after
            narrowed = detection._replace(kind=detector.kind.name, edges=detector.get_edges(keys[row]))
            return narrowed._replace(since=since, before=before, after=after)
    return detection


def _find_containing_keys(detector: ChangeDetector, detection: Detection) -> np.ndarray:
    """Return the keys of the tracked subjects that contain all values of `detection`."""
    keys = detector.tracked.rows[: len(detector.tracked), : MASK + 1]
    for value in detection.values:
        keys = keys[(keys[:, :MASK] == detector.labels.indices.get(value, UNKNOWN)).any(axis=1)]
    return keys
