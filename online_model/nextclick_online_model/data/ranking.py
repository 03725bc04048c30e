"""Model output: ranked items with scores and reason codes."""

from dataclasses import dataclass

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, find_slot, inline_kernel, select_top_k

_TEXTS: list[str] = []


def _register_reason(text: str) -> int:
    _TEXTS.append(text)
    return len(_TEXTS) - 1


BESTSELLER = _register_reason("fallback: popular now")
VIEWED = _register_reason("viewed in this session")
FOLLOWS = _register_reason("viewed next by other visitors")
NEIGHBOURS = _register_reason("viewed in similar sessions")
NETWORK = _register_reason("close to this session's items")
COMPLETES = _register_reason("completes a frequent pattern")
SHARES_VALUE = _register_reason("popular, and shares an attribute with this session")
SHARES_VALUE_ONLY = _register_reason("shares an attribute with this session")
SELDOM_VIEWED = _register_reason("fallback: viewed in this shop")
LISTED = _register_reason("fallback: in the catalogue")
VIEWED_BEFORE = _register_reason("viewed on an earlier visit")
BOUGHT_BEFORE = _register_reason("bought on an earlier visit")
NEAR_HISTORY = _register_reason("viewed together with items of earlier visits")
SIMILAR_CONTENT = _register_reason("described like this session's items")
NEW_SIMILAR_CONTENT = _register_reason("new, and described like this session's items")
BOUGHT_TOGETHER = _register_reason("bought together with these items")
MOST_BOUGHT = _register_reason("among the most bought")
MOST_VIEWED = _register_reason("among the most viewed")
RISING = _register_reason("viewed more than usual")
PLUGIN_MODEL = _register_reason("scored by the shop's own model")
REASONS = tuple(_TEXTS)
# Reason texts for purchase-only data, which has no view events.
ORDER_REASONS = tuple(
    text if reason == VIEWED else text.replace("viewed", "bought") for reason, text in enumerate(REASONS)
)
SOFTMAX_TOP_K = 20
_MIN_LOGIT = np.float32(-1e9)
_NAN_SORT_KEY = 2**31 - 1


@dataclass(slots=True)
class RankedItems:
    """Three arrays of shape [queries, width]. Item -1 is padding."""

    items: Array
    scores: Array
    reasons: Array

    @classmethod
    def create_empty(cls, queries: int, width: int) -> "RankedItems":
        items = np.empty(shape := (queries, width), np.int32)
        items.fill(-1)
        return cls(items, np.zeros(shape, np.float32), np.zeros(shape, np.uint8))

    @classmethod
    def concatenate_columns(cls, parts: "list[RankedItems]") -> "RankedItems":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.items, part.scores, part.reasons) for part in parts), strict=True)
        return cls(*(np.concatenate(column, axis=1) for column in columns))

    @classmethod
    def concatenate_rows(cls, parts: "list[RankedItems]") -> "RankedItems":
        """Concatenate `parts`, which must have equal widths, along the query axis."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            *map(
                np.concatenate, zip(*((part.items, part.scores, part.reasons) for part in parts), strict=True)
            )
        )

    @classmethod
    def from_shared_items(
        cls, queries: int, items: Array, scores: Array | float, reason: int
    ) -> "RankedItems":
        ranking = cls.create_empty(queries, len(items))
        ranking.items[:], ranking.scores[:], ranking.reasons[:] = items, scores, reason
        return ranking

    def select_rows(self, rows: Array | slice) -> "RankedItems":
        return RankedItems(self.items[rows], self.scores[rows], self.reasons[rows])

    def apply_softmax(self) -> "RankedItems":
        """Convert logits to probabilities, normalised over the top SOFTMAX_TOP_K so that list length has no
        effect.

        NaN is treated as the minimum logit.
        """
        return RankedItems(self.items, _compute_top_k_softmax(self.items, self.scores), self.reasons)

    def boost_reason(self, reason: int, lift: float) -> "RankedItems":
        return RankedItems(
            self.items, self.scores + np.float32(lift) * (self.reasons == reason), self.reasons
        )

    def select_top_k(self, k: int, bestsellers: Array, allowed_mask: Array) -> "RankedItems":
        """Return the top `k` distinct allowed items per row, filled with `bestsellers` and then any allowed item."""
        order = _compute_sort_keys(self.scores.astype(np.float32, copy=False))
        order.sort()
        return RankedItems(
            *_copy_allowed(self.items, self.scores, self.reasons, order, bestsellers, allowed_mask, k)
        )

    def find_ranks(self, targets: Array) -> Array:
        """Return the 1-based rank of each of `targets`, or 0 if it is absent."""
        found = self.items == targets[:, None]
        return np.where(found.any(axis=1), found.argmax(axis=1) + 1, 0)


@allocating_kernel
def _compute_top_k_softmax(items: Array, logits: Array) -> Array:
    probabilities, chosen = np.empty(logits.shape, np.float32), np.empty(SOFTMAX_TOP_K, np.int32)
    for row in range(len(items)):
        weights, top, total = probabilities[row], _MIN_LOGIT, np.float32(0)
        for column in range(len(weights)):
            logit = logits[row, column]
            weights[column] = logit if items[row, column] >= 0 and np.isfinite(logit) else _MIN_LOGIT
            top = max(top, weights[column])
        for column in range(len(weights)):
            weights[column] = np.exp(max(weights[column] - top, np.float32(-80)))
        for column in chosen[: select_top_k(weights, SOFTMAX_TOP_K, chosen)]:
            total += weights[column]
        for column in range(len(weights)):
            weights[column] /= total
    return probabilities


@allocating_kernel
def _compute_sort_keys(scores: Array) -> Array:
    """Return int64 keys that sort `scores` in descending order with NaN last. The low 32 bits hold the column.

    Sorting these keys is several times faster than a stable argsort.
    """
    keys = np.empty(scores.shape, np.int64)
    for row in range(len(scores)):
        for column in range(scores.shape[1]):
            score = scores[row, column]
            size = np.int64(np.float32(abs(score)).view(np.int32))
            keys[row, column] = (
                _NAN_SORT_KEY if np.isnan(score) else -size if score > 0 else size
            ) << 32 | column
    return keys


@allocating_kernel
def _copy_allowed(
    items: Array, scores: Array, reasons: Array, order: Array, bestsellers: Array, allowed_mask: Array, k: int
) -> tuple[Array, Array, Array]:
    shape, size = (len(items), k), 16
    best_items, best_scores = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    best_reasons = np.zeros(shape, np.uint8)
    while size < 2 * k + 2:
        size *= 2
    seen = np.empty(size, np.int32)
    # Computed once for all rows, because a selective filter makes this a full catalogue scan.
    fill, filled = np.empty(0, np.int32), False
    for row in range(len(items)):
        seen[:] = -1
        count = 0
        for key in order[row]:
            column = key & 0xFFFFFFFF
            item = items[row, column]
            if count == k:
                break
            if (
                item >= 0
                and (item >= len(allowed_mask) or allowed_mask[item])
                and _insert_if_absent(seen, item)
            ):
                best_items[row, count] = item
                best_scores[row, count] = scores[row, column]
                best_reasons[row, count] = reasons[row, column]
                count += 1
        if count < k and not filled:
            fill, filled = _find_fallback_items(bestsellers, allowed_mask, k, size), True
        for item in fill:
            if count < k and _insert_if_absent(seen, item):
                best_items[row, count] = item
                count += 1
    return best_items, best_scores, best_reasons


@inline_kernel
def _insert_if_absent(seen: Array, item: int) -> bool:
    slot = find_slot(seen, item)
    free = seen[slot] < 0
    seen[slot] = item
    return free


@allocating_kernel
def _find_fallback_items(bestsellers: Array, allowed_mask: Array, k: int, size: int) -> Array:
    found, seen, count = np.empty(k, np.int32), np.full(size, -1, np.int32), 0
    for index in range(len(bestsellers) + len(allowed_mask)):
        item = bestsellers[index] if index < len(bestsellers) else index - len(bestsellers)
        if count == k:
            break
        if allowed_mask[item] and _insert_if_absent(seen, item):
            found[count] = item
            count += 1
    return found[:count]
