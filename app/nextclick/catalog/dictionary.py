"""The distinct values of one attribute, each with an integer code."""

from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.dtypes import StringDType

from nextclick.catalog.arrays import build_mask, ensure_writable
from nextclick.catalog.values import to_text
from nextclick_online_model.arrays import (
    Array,
    StateDict,
    compute_offsets,
    expand_ranges,
    extract_state_dict,
    prefix_state_dicts,
)
from nextclick_online_model.data.id_table import IdTable
from nextclick_streams.events import AttributeValue

MISSING = 0
# A string is its own key. The key of any other value is this prefix and its JSON.
JSON_PREFIX = "\0"
_MAX_CACHED_SUBSTRINGS = 32
_MISSING_KEY = f"{JSON_PREFIX}null"
_encode_lines, _decode_json = msgspec.json.Encoder().encode_lines, msgspec.json.Decoder().decode


def encode_keys(values: Sequence[AttributeValue]) -> list[str]:
    """Return the key of each of `values`. None, NaN, "" and [] have the key of `MISSING`."""
    lines = iter(
        _encode_lines([value for value in values if not isinstance(value, str)]).decode().split("\n")
    )
    keys = (
        value.lstrip(JSON_PREFIX) if isinstance(value, str) else JSON_PREFIX + next(lines) for value in values
    )
    return [_MISSING_KEY if key in ("", "\0[]") else key for key in keys]


class ValueDictionary:
    """Append-only, so a code stays valid while another thread adds values.

    Rules compare texts, so each value also lists the codes of its texts: one for a scalar, several for a list.
    """

    def __init__(self, state: StateDict | None = None) -> None:
        if state is None:
            self.keys = IdTable([_MISSING_KEY])
            self._offsets, self._text_codes = np.array([0, 1]), np.array([MISSING], np.int32)
        else:
            self.keys = IdTable.from_state_dict(extract_state_dict(state, "keys"))
            self._offsets, self._text_codes = state["offsets"], state["text_codes"]
        self._size = len(self.keys)
        # Name -> (result by code, whether it is computed).
        self._derived: dict[Hashable, tuple[Array, Array]] = {}
        self._substring_masks: dict[str, Array] = {}

    def __len__(self) -> int:
        return self._size

    def get_state_dict(self) -> StateDict:
        offsets = self._offsets[: self._size + 1]
        arrays = {"offsets": offsets, "text_codes": self._text_codes[: offsets[-1]]}
        return arrays | prefix_state_dicts(keys=self.keys.get_state_dict())

    def add_keys(self, keys: Sequence[str]) -> Array:
        codes = self.keys.add_names(keys)
        if len(self.keys) > self._size:
            positions = np.flatnonzero(codes >= self._size)
            self._index_texts(
                dict(zip(codes[positions].tolist(), map(keys.__getitem__, positions.tolist()), strict=True))
            )
        return codes

    @property
    def has_lists(self) -> bool:
        """Whether any value has several texts."""
        return bool(self._offsets[self._size] > self._size)

    def get_values(self, codes: Array) -> list[AttributeValue]:
        keys = self.keys.get_names(codes)
        return [_decode_json(key[1:]) if key[0] == JSON_PREFIX else key for key in keys]

    def get_first_text_codes(self, codes: Array) -> Array:
        return self._text_codes.take(self._offsets.take(codes) if self.has_lists else codes)

    def get_text_codes(self, codes: Array) -> tuple[Array, Array]:
        """Return the concatenated text codes of `codes`, and the count of each. A missing value has `MISSING`."""
        starts = self._offsets[codes]
        lengths = self._offsets[codes + 1] - starts
        return self._text_codes[expand_ranges(starts, lengths) if self.has_lists else starts], lengths

    def get_texts(self, codes: Array) -> list[tuple[str, ...]]:
        if not self.has_lists:
            texts = self.keys.get_names(self.get_first_text_codes(codes))
            return [() if text[0] == JSON_PREFIX else (text,) for text in texts]
        distinct, inverse = np.unique(codes, return_inverse=True)
        text_codes, lengths = self.get_text_codes(distinct)
        texts = self.keys.get_names(text_codes)
        tuples = [
            () if text_codes[start] == MISSING else tuple(texts[start:end])
            for start, end in pairwise(compute_offsets(lengths).tolist())
        ]
        return list(map(tuples.__getitem__, inverse.tolist()))

    def find_texts(self, texts: Collection[str]) -> Array:
        """Return a mask over codes that selects `texts`."""
        return build_mask(
            self._size, self.keys.find_indices([text for text in texts if text[:1] > JSON_PREFIX])
        )

    def find_substring(self, substring: str) -> Array:
        """Return a mask over codes that selects the texts whose case-folded form contains `substring`."""
        masks = self._substring_masks
        mask = masks.pop(substring, np.zeros(0, bool))
        if len(mask) < self._size:
            new_texts = self.map_texts("casefold", str.casefold, StringDType())[len(mask) :]
            mask = np.append(mask, np.strings.find(new_texts, substring) >= 0)
        if len(masks) >= _MAX_CACHED_SUBSTRINGS:
            del masks[next(iter(masks))]
        masks[substring] = mask
        return mask

    def match_texts(self, text_mask: Array) -> Array:
        """Return a mask over codes that selects the values with any text in `text_mask`."""
        offsets = self._offsets[: len(text_mask) + 1]
        matches = text_mask[self._text_codes[: offsets[-1]]]
        return np.logical_or.reduceat(matches, offsets[:-1]) if len(matches) > len(text_mask) else matches

    def map_texts(
        self, name: Hashable, function: Callable[[str], Any], dtype: Any, codes: Array | None = None
    ) -> Array:
        """Return `function` of the texts `codes`, or of all. Results are cached under `name`.

        A code that is no text, such as `MISSING`, passes the empty string.
        """
        size = self._size
        results, is_computed = self._derived.get(name) or (np.zeros(0, dtype), np.zeros(0, bool))
        if len(is_computed) < size:
            results, is_computed = self._derived[name] = (
                ensure_writable(results, size),
                ensure_writable(is_computed, size),
            )
        selection = slice(size) if codes is None else codes
        if not (is_done := is_computed[selection]).all():
            pending = np.flatnonzero(~is_done) if codes is None else np.unique(codes[~is_done])
            for chunk in np.array_split(pending, len(pending) // 10_000 + 1):
                keys = self.keys.get_names(chunk)
                results[chunk] = [function("" if key[0] == JSON_PREFIX else key) for key in keys]
                is_computed[chunk] = True
        return results[selection]

    def _index_texts(self, new_keys: dict[int, str]) -> None:
        """Record the texts of `new_keys`, which maps each code from `len(self)` on to its key."""
        first = self._size
        texts = {code: _decode_texts(key) for code, key in new_keys.items() if key[0] == JSON_PREFIX}
        member_codes = self.keys.add_names(list(chain.from_iterable(texts.values())))
        end = len(self.keys)
        positions = np.array(list(texts), np.intp) - first
        lengths = np.ones(end - first, np.int64)
        lengths[positions] = list(map(len, texts.values()))
        offsets = compute_offsets(lengths)
        text_codes = np.repeat(np.arange(first, end, dtype=np.int32), lengths)
        text_codes[expand_ranges(offsets[positions], lengths[positions])] = member_codes
        used = int(self._offsets[first])
        self._offsets = ensure_writable(self._offsets, end + 1)
        self._text_codes = ensure_writable(self._text_codes, used + len(text_codes))
        self._offsets[first : end + 1] = used + offsets
        self._text_codes[used : used + len(text_codes)] = text_codes
        self._size = end


def _decode_texts(key: str) -> list[str]:
    """Return the distinct, non-empty texts of a JSON `key`, or else the key of `MISSING`."""
    value = _decode_json(key[1:])
    if type(value) is not list:
        return [to_text(value)]
    texts = {
        element if type(element) is str else to_text(element): None
        for element in value
        if element is not None
    }
    return [text for text in texts if text[:1] > JSON_PREFIX] or [_MISSING_KEY]
