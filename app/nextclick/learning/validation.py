"""Compares a candidate version with the last validated one on held-out sessions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.versions.serving_model import ServingModel
from nextclick_streams.events import Context, Session

VALIDATION_SESSIONS = 200
MIN_SESSIONS = 30
TARGETS_PER_SESSION = 10
K = 20
# A candidate fails only if its regression is both statistically significant and large enough to matter.
STANDARD_ERRORS = 3.0
TOLERATED_LOSS = 0.1


class ValidationResult(NamedTuple):
    passed: bool
    score: float
    baseline_score: float


def compare_versions(
    candidate: ServingModel, baseline: ServingModel, sessions: Sequence[Session], catalog: Catalog
) -> ValidationResult:
    """Compare per-session MRR@20 of `candidate` and `baseline`. Each session must have at least 2 clicks."""
    cases = [
        (session_index, _build_prefix_context(session, end), session.items[end])
        for session_index, session in enumerate(sessions)
        for end in range(1, min(len(session.items), TARGETS_PER_SESSION + 1))
    ]
    session_indices, prefixes, targets = zip(*cases, strict=True)

    def compute_reciprocal_ranks(version: ServingModel) -> np.ndarray:
        hits = version.rank_items(prefixes, K, catalog).ids == np.array(targets, object)[:, None]
        return np.bincount(session_indices, hits @ (1 / np.arange(1, K + 1))) / np.bincount(session_indices)

    candidate_scores, baseline_scores = (
        compute_reciprocal_ranks(candidate),
        compute_reciprocal_ranks(baseline),
    )
    loss = baseline_scores - candidate_scores
    noise_threshold = STANDARD_ERRORS * loss.std(ddof=1) / np.sqrt(len(loss))
    worse = loss.mean() > max(noise_threshold, TOLERATED_LOSS * baseline_scores.mean())
    return ValidationResult(not worse, float(candidate_scores.mean()), float(baseline_scores.mean()))


def _build_prefix_context(session: Session, end: int) -> Context:
    return Context(
        items=tuple(session.items[:end]),
        types=session.types[:end],
        times=session.times[:end],
        history=session.history,
        now=session.times[end - 1] if session.times else session.end,
    )
