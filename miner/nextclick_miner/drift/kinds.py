"""The kinds of tracked subject: values, steps and patterns."""

from typing import NamedTuple

import numpy as np

from nextclick_miner.drift.likelihood import MIN_SPAN
from nextclick_miner.graphlets.shapes import MASKS, SUBPATTERN_OFFSETS, SUBPATTERNS

_IDENTITY_SUBPATTERNS = np.arange(len(MASKS) + 1), MASKS.astype(SUBPATTERNS.dtype)


class SubjectKind(NamedTuple):
    name: str
    subpatterns: tuple[np.ndarray, np.ndarray]
    min_change: str  # name of the `DriftSettings` field
    # Nats added to the threshold for an increase and a decrease. Calibrated on shuffled real sessions, so that the
    # three kinds together meet the false alert budget.
    margins: tuple[float, float]
    # A change that spans fewer sessions, or has a smaller difference, is not reported even if significant.
    min_span: int
    min_difference: float
    max_log: int


VALUE = SubjectKind("value", _IDENTITY_SUBPATTERNS, "min_signal_change", (1.5, 1.5), 500, 0.004, 200_000)
STEP = SubjectKind("step", _IDENTITY_SUBPATTERNS, "min_pattern_change", (3.5, 4.0), 200, 0.002, 200_000)
PATTERN = SubjectKind(
    "pattern", (SUBPATTERN_OFFSETS, SUBPATTERNS), "min_pattern_change", (2.0, 2.8), MIN_SPAN, 0, 400_000
)
# Two values that one session bought. Its counts are kept, but it raises no alerts.
TOGETHER = STEP._replace(name="together")
# The kinds that raise alerts, most specific first.
KINDS = (PATTERN, STEP, VALUE)
