"""One dictionary-encoded attribute of all items, and whether it is categorical or numeric."""

import re
from collections.abc import Sequence

import numpy as np

from nextclick.catalog.arrays import ensure_writable, pad_array
from nextclick.catalog.dictionary import JSON_PREFIX, MISSING, ValueDictionary, encode_keys
from nextclick.catalog.names import get_name_hints
from nextclick.catalog.values import MAX_VALUE_CHARACTERS, PLAIN_AMOUNT, compute_bucket, to_text
from nextclick_online_model.arrays import Array, StateDict, extract_state_dict, prefix_state_dicts
from nextclick_streams.events import AttributeValue
from nextclick_streams.mapping.amounts import DecimalMark, detect_decimal_mark, parse_amount
from nextclick_streams.mapping.values import ROUNDED_ID

# The number of values in a list: stored for an entry, and stored for a click or mined.
MAX_VALUES, MAX_MINED_VALUES = 10_000, 100
# With fewer items, the values are too small a sample to classify the attribute.
MIN_SAMPLE_ITEMS = 30
# In real data, brands and sellers have about one value per eight items, and titles nearly one per item.
_NEAR_UNIQUE_RATIO = 0.8
_ITEMS_PER_SHARED_VALUE = 8
# The dictionary is rebuilt when it exceeds twice its live size by this many values.
_MIN_UNUSED_VALUES = 1024
# A column is stored without its empty rows if fewer than one in this many have a value.
_SPARSE_RATIO = 16
# The bits of a text's number flags.
_AMOUNT, _FRACTIONAL, _DECIMAL_COMMA, _DECIMAL_POINT = _FLAGS = 1, 2, 4, 8


class CatalogColumn:
    """`codes[row]` is an item's value in `dictionary`, and `is_from_entry[row]` whether its entry defines it."""

    def __init__(self, name: str, numeric: bool | None, state: StateDict | None = None) -> None:
        self.hints = get_name_hints(name)
        self._numeric = False if numeric is None and self.hints.is_non_numeric else numeric
        # Whether ids arrived rounded, like 2.05E+18, which would merge distinct values.
        self.has_rounded_ids = False
        self.dictionary = ValueDictionary(state and extract_state_dict(state, "dictionary"))
        state = state or {}
        self.codes = state.get("codes", np.zeros(0, np.int32))
        self.is_from_entry = state.get("is_from_entry", np.zeros(0, bool))
        if (rows := state.get("rows")) is not None:
            self.codes, self.is_from_entry = (
                _scatter_values(values, rows) for values in (self.codes, self.is_from_entry)
            )
        # By text code: the number of items whose first text it is, and its number flags.
        self._counts = state.get("counts", np.zeros(1, np.int32))
        self._flags = state.get("flags", np.zeros(0, np.uint8))
        self._parsed_count = len(self._flags)
        self._live_size = int(state.get("live_size", [1])[0])
        self.item_count = int(np.count_nonzero(self.codes))
        self.entry_item_count = int(np.count_nonzero(self.is_from_entry & (self.codes != MISSING)))
        self.distinct_count, self._flag_counts = 0, dict.fromkeys(_FLAGS, 0)
        self._count_texts(np.flatnonzero(self._counts), 1)

    def get_state_dict(self, row_count: int) -> StateDict:
        state = prefix_state_dicts(dictionary=self.dictionary.get_state_dict())
        rows: Array | slice = slice(row_count)
        if _SPARSE_RATIO * self.item_count < row_count:
            rows = state["rows"] = np.flatnonzero(self.is_from_entry | (self.codes != MISSING))
        return state | {
            "codes": self.codes[rows],
            "is_from_entry": self.is_from_entry[rows],
            "counts": self._counts[: len(self.dictionary)],
            "flags": self._flags[: self._parsed_count],
            "live_size": np.array([self._live_size]),
        }

    # Updates

    def ensure_capacity(self, row_count: int) -> None:
        self.codes = pad_array(self.codes, row_count)
        self.is_from_entry = pad_array(self.is_from_entry, row_count)

    def encode_keys(self, values: Sequence[AttributeValue]) -> list[str]:
        """Normalise `values` to dictionary keys. None, "" and [] give the key of `MISSING`."""
        keys = encode_keys(values)
        for position, key in enumerate(keys):
            if not (key.isascii() and 0 < len(key) <= MAX_VALUE_CHARACTERS) or "+" in key:
                (keys[position],) = encode_keys([self._normalize_value(values[position])])
        return keys

    def set_codes(self, rows: Array, codes: Array, is_from_entry: Array) -> None:
        """Store `codes` in the distinct `rows`."""
        old_codes, was_from_entry = self.codes[rows], self.is_from_entry[rows]
        self.codes = ensure_writable(self.codes, 0)
        self.is_from_entry = ensure_writable(self.is_from_entry, 0)
        self.codes[rows], self.is_from_entry[rows] = codes, is_from_entry
        self.item_count += int(np.count_nonzero(codes) - np.count_nonzero(old_codes))
        self.entry_item_count += int(
            np.count_nonzero(codes[is_from_entry]) - np.count_nonzero(old_codes[was_from_entry])
        )
        self._counts = counts = ensure_writable(self._counts, len(self.dictionary))
        added, removed = map(self.dictionary.get_first_text_codes, (codes, old_codes))
        texts = np.unique(np.concatenate([added, removed]))
        was_used = counts[texts] > 0
        np.add.at(counts, added, 1)
        np.subtract.at(counts, removed, 1)
        counts[MISSING] = 0
        is_used = counts[texts] > 0
        self._count_texts(texts[is_used & ~was_used], 1)
        self._count_texts(texts[was_used & ~is_used], -1)
        if len(self.dictionary) > 2 * self._live_size + _MIN_UNUSED_VALUES:
            self._compact_dictionary()

    def select_rows(self, rows: Array) -> None:
        """Renumber the rows. The omitted ones must be empty."""
        self.codes, self.is_from_entry = self.codes[rows], self.is_from_entry[rows]

    # Values

    def get_first_text_codes(self, rows: Array | slice) -> Array:
        return self.dictionary.get_first_text_codes(self.codes[rows])

    def get_first_text_counts(self) -> Array:
        """Return the number of items by the code of their first text."""
        return self._counts[: len(self.dictionary)]

    def sample_texts(self, limit: int) -> list[str]:
        """Return up to `limit` distinct first texts, oldest first."""
        return self.dictionary.keys.get_names(np.flatnonzero(self._counts)[:limit])

    def encode_mined_values(self, rows: Array) -> tuple[Array, list[str]]:
        """Return (indices, labels) of the first texts of `rows`, or of their buckets if numeric. -1 is missing."""
        text_codes, first_positions, inverse = np.unique(
            self.get_first_text_codes(rows), return_index=True, return_inverse=True
        )
        # Label order follows `rows`, so it does not depend on the order in which the values were stored.
        order = first_positions.argsort()
        labels: dict[str, int] = {}
        indices = np.empty(len(order), np.int32)
        indices[order] = [
            labels.setdefault(label, len(labels)) if label else -1
            for label in self.get_mined_labels(text_codes[order])
        ]
        return indices[inverse], list(labels)

    def get_mined_labels(self, text_codes: Array) -> list[str | None]:
        if not self.is_numeric:
            return self.dictionary.map_texts("text", lambda text: text or None, object, text_codes).tolist()
        mark = self.decimal_mark
        buckets = self.dictionary.map_texts(
            ("bucket", mark), lambda text: compute_bucket(text, mark), object, text_codes
        )
        return buckets.tolist()

    @property
    def decimal_mark(self) -> DecimalMark:
        """The decimal mark of most unambiguous values. It disambiguates `1.299` and `1,299`."""
        return "," if self._flag_counts[_DECIMAL_COMMA] > self._flag_counts[_DECIMAL_POINT] else "."

    @property
    def is_numeric(self) -> bool:
        """Whether the values are amounts. Integers may be ids, so this needs a name hint or fractional values."""
        if self._numeric is not None:
            return self._numeric
        amount_count = self._flag_counts[_AMOUNT]
        if self.hints.is_numeric:
            return amount_count > 0.5 * self.distinct_count
        return (
            amount_count > 0.9 * self.distinct_count
            and self._flag_counts[_FRACTIONAL] > 0.2 * self.distinct_count
        )

    @property
    def is_near_unique(self) -> bool:
        """Whether a value identifies one item. Uses name hints, since a small catalogue has one item per brand."""
        if self.hints.is_group or self.is_numeric:
            return False
        if self.hints.is_unique_text:
            return self.item_count < _ITEMS_PER_SHARED_VALUE * self.distinct_count
        return (
            self.item_count >= MIN_SAMPLE_ITEMS and self.distinct_count > _NEAR_UNIQUE_RATIO * self.item_count
        )

    def _normalize_value(self, value: AttributeValue) -> AttributeValue:
        if isinstance(value, str):
            value = to_text(value)
            if "+" in value and self._numeric is False and re.match(ROUNDED_ID, value):
                value, self.has_rounded_ids = "", True
            return value or None
        if isinstance(value, list):
            elements = (
                to_text(element) if isinstance(element, str) else element for element in value[:MAX_VALUES]
            )
            return list(elements)
        return value

    def _count_texts(self, text_codes: Array, delta: int) -> None:
        """Add `delta` for each of `text_codes` to the statistics over distinct first texts."""
        self.distinct_count += delta * len(text_codes)
        if self._numeric is False or not len(text_codes):
            return
        if (start := self._parsed_count) < (end := len(self.dictionary)):
            self._flags, self._parsed_count = ensure_writable(self._flags, end), end
            self._flags[start:end] = list(map(_compute_number_flags, self.dictionary.keys[start:end]))
        flags = self._flags[text_codes]
        for flag in _FLAGS:
            self._flag_counts[flag] += delta * int(np.count_nonzero(flags & flag))

    def _compact_dictionary(self) -> None:
        """Drop the unused values, if they are at least a quarter of the dictionary."""
        old = self.dictionary
        is_live = np.zeros(len(old), bool)
        is_live[self.codes] = is_live[MISSING] = True
        is_live[old.get_text_codes(np.flatnonzero(is_live))[0]] = True
        live_codes = np.flatnonzero(is_live)
        self._live_size = len(live_codes)
        if 4 * len(live_codes) > 3 * len(old):
            return
        dictionary = ValueDictionary()
        # Every text of a live value is live, so the new codes are the positions in `live_codes`.
        new_codes = np.zeros(len(old), np.int32)
        new_codes[live_codes] = dictionary.add_keys(old.keys.get_names(live_codes))
        self.dictionary, self.codes, self._counts = (
            dictionary,
            new_codes[self.codes],
            self._counts[live_codes],
        )
        self._flags = self._flags[live_codes[live_codes < self._parsed_count]]
        self._parsed_count = len(self._flags)


def _scatter_values(values: Array, rows: Array) -> Array:
    dense = np.zeros(rows.max(initial=0) + 1, values.dtype)
    dense[rows] = values
    return dense


def _compute_number_flags(key: str) -> int:
    if plain := PLAIN_AMOUNT.fullmatch(key):
        decimals = plain[1] or ""
        return _AMOUNT | _DECIMAL_POINT * bool(decimals) | _FRACTIONAL * bool(decimals.strip("0"))
    if key[0] == JSON_PREFIX or (amount := parse_amount(key)) is None:
        return 0
    mark_flag = {",": _DECIMAL_COMMA, ".": _DECIMAL_POINT, None: 0}[detect_decimal_mark(key)]
    return _AMOUNT | _FRACTIONAL * (amount != amount.to_integral_value()) | mark_flag
