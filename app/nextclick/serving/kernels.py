"""The compiled greedy selection of list items under quotas, source rules and diversity."""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, find_slot, inline_kernel

# How a constraint relates an item's values to those of the source items.
ANY_SOURCE, SAME_AS_SOURCE, DIFFERENT_FROM_SOURCE = range(3)
# The columns of a list's bounds. Its entries are the sources, the fixed items, and then the ranked items.
SOURCES, FIXED, RANKED, END = range(4)
# Breaks ties by rank, so that a penalty can reorder the fallback items, which all score 0.
_RANK_EPSILON = 1e-9


@allocating_kernel
def select_entries(
    bounds: Array,
    scores: Array,
    codes: Array,
    code_offsets: Array,
    constraints: Array,
    title_tokens: Array,
    attribute_codes: Array,
    penalty: float,
    k: int,
) -> tuple[Array, Array, Array]:
    """Select up to `k` entries per list. Returns their positions after the sources, their scores, and the counts.

    bounds: [lists, 4]. scores: [entries], descending within a list's ranked items.
    constraints: [constraints, 2], each a limit per value and a source mode.
    codes[code_offsets[c * entries + e]:code_offsets[c * entries + e + 1]]: entry e's values for constraint c.
    title_tokens, attribute_codes: [entries, width], 0-padded. A score is multiplied by
    exp(-penalty * s * s), where s is the highest similarity to a selected entry.
    """
    positions, new_scores = np.zeros((len(bounds), k), np.int64), np.zeros((len(bounds), k))
    counts, entry_count = np.zeros(len(bounds), np.int64), len(scores)
    similarities, compared = np.zeros(entry_count), np.zeros(entry_count, np.int64)
    is_done, has_source = np.zeros(entry_count, np.bool_), np.zeros(len(constraints), np.bool_)
    for row in range(len(bounds)):
        start, fixed, ranked, end = bounds[row]
        size = 16
        for constraint in range(len(constraints)):
            base = constraint * entry_count
            while size < 2 * len(constraints) * (code_offsets[base + end] - code_offsets[base + start]):
                size *= 2
        # An open-addressing table of (constraint, value). `uses` counts the selected entries, or the sources.
        keys, uses = np.full(size, -1, np.int64), np.zeros(size, np.int64)
        has_source[:] = False
        for entry in range(start, fixed):
            _count_values(entry, True, codes, code_offsets, constraints, keys, uses, has_source)
        count, first = 0, fixed
        while count < k:
            while first < end and is_done[first]:
                first += 1
            best, best_gain = -1, -np.inf
            for entry in range(first, end):
                if is_done[entry]:
                    continue
                gain = np.log(max(scores[entry], 0.0) + _RANK_EPSILON / (1 + entry - fixed))
                if best >= 0 and (best < ranked or gain <= best_gain):
                    break
                if not _is_allowed(entry, codes, code_offsets, constraints, keys, uses, has_source):
                    is_done[entry] = True
                    continue
                if penalty > 0 and entry >= ranked:
                    for other in positions[row, compared[entry] : count]:
                        similarity = _compute_similarity(entry, fixed + other, title_tokens, attribute_codes)
                        similarities[entry] = max(similarities[entry], similarity * similarity)
                    compared[entry] = count
                    gain -= penalty * similarities[entry]
                if gain > best_gain:
                    best, best_gain = entry, gain
            if best < 0:
                break
            _count_values(best, False, codes, code_offsets, constraints, keys, uses, has_source)
            positions[row, count], is_done[best] = best - fixed, True
            new_scores[row, count] = np.rint(1e6 * scores[best] * np.exp(-penalty * similarities[best])) / 1e6
            count += 1
        counts[row] = count
    return positions, new_scores, counts


@inline_kernel
def _count_values(
    entry: int,
    is_source: bool,
    codes: Array,
    code_offsets: Array,
    constraints: Array,
    keys: Array,
    uses: Array,
    has_source: Array,
) -> None:
    for constraint in range(len(constraints)):
        if is_source == (constraints[constraint, 1] != ANY_SOURCE):
            cell = constraint * ((len(code_offsets) - 1) // len(constraints)) + entry
            for code in codes[code_offsets[cell] : code_offsets[cell + 1]]:
                if code:
                    key = code * len(constraints) + constraint
                    slot = find_slot(keys, key)
                    keys[slot], uses[slot] = key, uses[slot] + 1
                    has_source[constraint] = is_source


@inline_kernel
def _is_allowed(
    entry: int,
    codes: Array,
    code_offsets: Array,
    constraints: Array,
    keys: Array,
    uses: Array,
    has_source: Array,
) -> bool:
    for constraint in range(len(constraints)):
        cell, max_uses = constraint * ((len(code_offsets) - 1) // len(constraints)) + entry, 0
        for code in codes[code_offsets[cell] : code_offsets[cell + 1]]:
            max_uses = max(max_uses, uses[find_slot(keys, code * len(constraints) + constraint)])
        if constraints[constraint, 1] == SAME_AS_SOURCE:
            if has_source[constraint] and not max_uses:
                return False
        elif max_uses >= constraints[constraint, 0]:
            return False
    return True


@inline_kernel
def _compute_similarity(first: int, second: int, title_tokens: Array, attribute_codes: Array) -> float:
    """Return the mean of the titles' cosine and the fraction of equal attributes, of those that both entries have."""
    shared = first_length = second_length = 0
    for token in title_tokens[first]:
        if not token:
            break
        first_length += 1
        for other in title_tokens[second]:
            shared += token == other
    for other in title_tokens[second]:
        second_length += other != 0
    equal = present = 0
    for column in range(attribute_codes.shape[1]):
        if attribute_codes[first, column] and attribute_codes[second, column]:
            present += 1
            equal += attribute_codes[first, column] == attribute_codes[second, column]
    if not first_length or not second_length:
        return equal / max(present, 1)
    cosine = shared / np.sqrt(first_length * second_length)
    return float((cosine + equal / present) / 2 if present else cosine)
