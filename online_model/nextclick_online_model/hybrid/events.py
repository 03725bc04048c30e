"""Ranker features from event types and times. These sources add no candidates."""

from functools import partial

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, inline_kernel
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.popularity import BOUGHT, CARTED, MIDDLE, Popularity
from nextclick_online_model.data.sessions import CART, PURCHASE, Queries
from nextclick_online_model.hybrid.pool import approximate_log
from nextclick_online_model.hybrid.source import SourceOutput

_TYPE_FEATURES, _TIME_FEATURES = 6, 3
WAS_CARTED, WAS_BOUGHT, AFTER_CART, AFTER_PURCHASE, CART_RATE, PURCHASE_RATE = range(_TYPE_FEATURES)
DWELL, SINCE_SEEN, LATEST_GAP = range(_TIME_FEATURES)
_TYPICAL_GAP_MS = 30_000


class EventTypeSource:
    feature_count = _TYPE_FEATURES

    def __init__(self, popularity: Popularity) -> None:
        self._popularity = popularity

    def generate_candidates(
        self, queries: Queries, metadata: ItemMetadata, allowed_mask: Array
    ) -> SourceOutput | None:
        popularity, sessions = self._popularity, queries.sessions
        if popularity.only_type is not None:
            return None
        events = (sessions.items, sessions.types, queries.starts, queries.positions)
        compute_features = partial(_compute_type_features, *events, popularity.weights, popularity.unit)
        return SourceOutput(None, compute_features)


class EventTimeSource:
    feature_count = _TIME_FEATURES

    def generate_candidates(
        self, queries: Queries, metadata: ItemMetadata, allowed_mask: Array
    ) -> SourceOutput | None:
        sessions = queries.sessions
        if sessions.times[0] == sessions.times[-1] and len(sessions) == 1:
            return None
        compute_features = partial(
            _compute_time_features, sessions.items, sessions.times, queries.starts, queries.positions
        )
        return SourceOutput(None, compute_features)


@allocating_kernel
def _compute_type_features(
    clicks: Array,
    types: Array,
    starts: Array,
    positions: Array,
    weights: Array,
    unit: Array,
    first: int,
    items: Array,
) -> Array:
    out = np.zeros((len(items), _TYPE_FEATURES, items.shape[1]), np.float32)
    for row in range(len(items)):
        start, last = starts[first + row], positions[first + row]
        out[row, AFTER_CART], out[row, AFTER_PURCHASE] = types[last] == CART, types[last] == PURCHASE
        for click in range(start, last + 1):
            feature = WAS_CARTED if types[click] == CART else WAS_BOUGHT
            for column in range(items.shape[1] if types[click] >= CART else 0):
                if items[row, column] == clicks[click]:
                    out[row, feature, column] = 1
        for column, item in enumerate(items[row]):
            if 0 <= item < len(weights):
                visitors = weights[item, MIDDLE] * unit[MIDDLE] + 2
                out[row, CART_RATE, column] = 0.5 * approximate_log(
                    1 + 20 * weights[item, CARTED] * unit[CARTED] / visitors
                )
                out[row, PURCHASE_RATE, column] = 0.5 * approximate_log(
                    1 + 20 * weights[item, BOUGHT] * unit[BOUGHT] / visitors
                )
    return out


@allocating_kernel
def _compute_time_features(
    clicks: Array, times: Array, starts: Array, positions: Array, first: int, items: Array
) -> Array:
    out = np.zeros((len(items), _TIME_FEATURES, items.shape[1]), np.float32)
    for row in range(len(items)):
        start, last = starts[first + row], positions[first + row]
        if times[start] == times[last]:
            continue
        out[row, LATEST_GAP] = _scale_gap(times[last] - times[last - 1])
        for click in range(start, last):
            for column in range(items.shape[1]):
                if items[row, column] == clicks[click]:
                    out[row, DWELL, column] = _scale_gap(times[click + 1] - times[click])
                    out[row, SINCE_SEEN, column] = _scale_gap(times[last] - times[click])
    return out


@inline_kernel
def _scale_gap(gap: int) -> np.float32:
    """Return the log-scaled `gap`: about 0 at `_TYPICAL_GAP_MS`, and 0 if it is unknown."""
    return np.float32(0.4) * approximate_log((gap + 1000) / _TYPICAL_GAP_MS) if gap > 0 else np.float32(0)
