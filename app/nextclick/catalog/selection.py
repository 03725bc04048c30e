"""Selects the attributes to mine by the information content of their values."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from operator import eq
from typing import NamedTuple

import numpy as np

from nextclick.catalog.arrays import build_mask
from nextclick.catalog.column import MIN_SAMPLE_ITEMS, CatalogColumn
from nextclick.catalog.names import GROUP_ID, find_name_by_role
from nextclick.catalog.values import parse_datetime
from nextclick.settings.catalog import MAX_MINED_ATTRIBUTES
from nextclick_online_model.arrays import Array
from nextclick_streams.mapping.amounts import parse_amount
from nextclick_streams.mapping.names import is_bookkeeping_attribute
from nextclick_streams.mapping.values import normalize_attribute_name

_VALUE_SAMPLE_SIZE, _DUPLICATE_SAMPLE_SIZE, _ITEM_SAMPLE_SIZE = 50, 100, 5_000
_FREE_TEXT_WORDS, _FREE_TEXT_CHARACTERS = 8, 60
_URL_PATTERN = re.compile(r"https?://|\S+\.(jpe?g|png|gif|webp|avif)$", re.IGNORECASE)
# Hysteresis: deselecting an attribute discards its patterns, so a replacement must score clearly higher.
_HYSTERESIS_WEIGHT = 1.5
# Users query categories, brands and prices, so these outrank equally informative attributes.
_COMMON_ATTRIBUTE_WEIGHT = 2.0


class AttributeSelection(NamedTuple):
    mined: list[str]
    # The exclusion reason of each attribute that is not in `mined`.
    reasons: dict[str, str]
    # Code attribute -> the attribute that stores its labels.
    label_attributes: dict[str, str]
    # The attributes that models do not use as features either.
    ignored: set[str]


def select_attributes(
    columns: Mapping[str, CatalogColumn],
    item_count: int,
    requested: Sequence[str] | None,
    previous: Sequence[str],
) -> AttributeSelection:
    """Select the attributes to mine. `requested` is `catalog.attributes`; `previous` is the current selection."""
    ignored = _find_ignored_attributes(columns, previous)
    reasons = ignored | {
        name: reason
        for name, column in columns.items()
        if name not in ignored and (reason := _get_exclusion_reason(column, item_count))
    }
    categorical = {
        name: column for name, column in columns.items() if name not in reasons and not column.is_numeric
    }
    digit_names = {name for name, column in categorical.items() if _is_majority_match(str.isdigit, column)}
    label_attributes = {
        code: name
        for code, name in permutations(categorical, 2)
        if name not in digit_names
        and _is_label_column(categorical[name], categorical[code], code in digit_names)
    }
    for code, name in label_attributes.items():
        if _is_equally_informative(categorical[name], categorical[code]):
            reasons[code] = f"it is the code of {name!r}"
    if requested is None:
        eligible = [name for name in columns if name not in reasons]
    else:
        normalized_names = set(map(normalize_attribute_name, requested))
        eligible = [name for name in columns if normalize_attribute_name(name) in normalized_names]
        reasons, ignored = {}, {}
    if set(eligible) == set(previous):
        return AttributeSelection(list(previous), reasons, label_attributes, set(ignored))

    price = find_name_by_role("price", eligible)
    scores = {
        name: _compute_information_score(columns[name], item_count)
        * (_COMMON_ATTRIBUTE_WEIGHT if columns[name].hints.is_group or name == price else 1)
        * (_HYSTERESIS_WEIGHT if name in previous else 1)
        for name in eligible
    }
    # Anyone can send clicks, so their attributes never displace those of entries.
    eligible.sort(key=lambda name: (columns[name].entry_item_count > 0, scores[name]), reverse=True)
    mined = sorted(eligible[:MAX_MINED_ATTRIBUTES], key=lambda name: columns[name].hints.order)
    reasons |= dict.fromkeys(
        eligible[MAX_MINED_ATTRIBUTES:], f"{MAX_MINED_ATTRIBUTES} other attributes tell more"
    )
    return AttributeSelection(
        list(previous) if set(mined) == set(previous) else mined, reasons, label_attributes, set(ignored)
    )


def _find_ignored_attributes(columns: Mapping[str, CatalogColumn], previous: Sequence[str]) -> dict[str, str]:
    """Return the reason for each attribute that neither patterns nor models use by default."""
    reasons = {
        name: "buyers do not choose by it"
        for name, column in columns.items()
        # A sale price may be the only price. Otherwise it is found as a duplicate.
        if column.hints.is_internal or (is_bookkeeping_attribute(name) and "price" not in column.hints.words)
    }
    reasons |= {
        name: "it identifies a product or a page"
        for name in (GROUP_ID, "url", "image_url")
        if name in columns
    }
    for standard in filter(columns.__contains__, ("brand", "category", "price")):
        copies = [
            name
            for name in columns.keys() - {*reasons, "brand", "category", "price"}
            if _is_duplicate_column(columns[name], columns[standard])
        ]
        # Patterns are stored under a name, so the mined one stays. Otherwise the shop's own name is preferred.
        kept = min(
            [*sorted(copies), standard],
            key=lambda name: (
                name not in previous,
                is_bookkeeping_attribute(name) or columns[name].item_count < columns[standard].item_count,
            ),
        )
        reasons |= {name: f"it duplicates {kept!r}" for name in (*copies, standard) if name != kept}
    return reasons


def _is_duplicate_column(column: CatalogColumn, standard: CatalogColumn) -> bool:
    """Return whether `column` is a source of the `standard` attribute, judging by the items that have both."""
    if column.is_numeric != standard.is_numeric:
        return False
    rows = _sample_shared_rows(column, standard)[:_DUPLICATE_SAMPLE_SIZE]
    if standard.is_numeric and "price" in column.hints.words:
        # A regular price and a sale price differ from the standard one for some items, and add little to it.
        return len(rows) > 0
    if standard.is_numeric:
        own, expected = (
            [
                parse_amount(texts[0], each.decimal_mark)
                for texts in each.dictionary.get_texts(each.codes[rows])
            ]
            for each in (column, standard)
        )
        return 2 * sum(map(eq, own, expected)) > len(rows)
    texts = (each.dictionary.get_texts(each.codes[rows]) for each in (column, standard))
    return sum(map(eq, *texts)) > 0.9 * len(rows)


def _sample_shared_rows(first: CatalogColumn, second: CatalogColumn) -> Array:
    """Return the first rows in which both columns have a value."""
    count = min(len(first.codes), len(second.codes))
    return np.flatnonzero((first.codes[:count] > 0) & (second.codes[:count] > 0))[:_ITEM_SAMPLE_SIZE]


def _get_exclusion_reason(column: CatalogColumn, item_count: int) -> str | None:
    # One item in a small catalogue does not prove that the attribute is constant.
    if column.distinct_count == 1 and (column.item_count > 1 or item_count >= MIN_SAMPLE_ITEMS):
        codes = np.flatnonzero(build_mask(len(column.dictionary), column.codes))
        if len(set(column.dictionary.get_texts(codes[codes > 0][:_VALUE_SAMPLE_SIZE]))) == 1:
            return "it has only one value"
    if column.is_near_unique:
        return "nearly every item has its own value"
    if _is_majority_match(parse_datetime, column):
        return "it holds dates"
    return (
        "it is free text" if not column.hints.is_group and _is_majority_match(_is_free_text, column) else None
    )


def _is_majority_match(predicate: Callable[[str], object], column: CatalogColumn) -> bool:
    sample = column.sample_texts(_VALUE_SAMPLE_SIZE)
    return 2 * sum(map(bool, map(predicate, sample))) > len(sample)


def _is_free_text(text: str) -> bool:
    # A category path is long, but each of its segments is short.
    segment = max(re.split(r" [>/] |[>|]", text), key=len)
    return (
        len(segment) > _FREE_TEXT_CHARACTERS
        or len(segment.split()) >= _FREE_TEXT_WORDS
        or bool(_URL_PATTERN.match(text))
    )


def _compute_information_score(column: CatalogColumn, item_count: int) -> float:
    """Return an entropy-based score, highest for many large groups.

    A single group carries no information, and singleton groups never repeat.
    """
    counts, covered_count = column.get_first_text_counts(), column.item_count
    if column.is_numeric:
        codes, bucket_counts = np.flatnonzero(counts), Counter[str | None]()
        for bucket, count in zip(column.get_mined_labels(codes), counts[codes].tolist(), strict=True):
            bucket_counts[bucket] += count
        covered_count -= bucket_counts.pop(None, 0)
        counts = np.array(list(bucket_counts.values()))
    elif column.dictionary.has_lists:
        value_counts = np.bincount(column.codes)[1:]
        text_codes, lengths = column.dictionary.get_text_codes(np.arange(len(value_counts)) + 1)
        counts = np.bincount(text_codes, np.repeat(value_counts, lengths))
    sizes = counts[counts > 0].astype(float)
    fractions = sizes / sizes.sum()
    entropy = -float(fractions @ np.log(fractions))
    return covered_count / item_count * entropy * (1 - entropy / math.log(sizes.sum() + 2))


def _is_label_column(name: CatalogColumn, code: CatalogColumn, digits: bool) -> bool:
    """Return whether `code`, whose values are mostly `digits` or not, maps each to a single value of `name`."""
    if name.distinct_count > 1.1 * code.distinct_count:
        return False
    if name.hints.stem == code.hints.stem:
        if not digits and (name.hints.is_code or not code.hints.is_code):
            return False
    # Columns with unrelated names need a stricter test: on few rows, any two can correlate by chance.
    elif (
        not digits
        or (name.hints.is_group and code.hints.is_group)
        or code.item_count < 4 * code.distinct_count
        or not _is_equally_informative(name, code)
    ):
        return False
    rows = _sample_shared_rows(code, name)
    pairs = set(
        zip(code.get_first_text_codes(rows).tolist(), name.get_first_text_codes(rows).tolist(), strict=True)
    )
    return 0 < len(pairs) <= 1.02 * len({value for value, _ in pairs})


def _is_equally_informative(name: CatalogColumn, code: CatalogColumn) -> bool:
    return name.distinct_count >= 0.8 * code.distinct_count and name.item_count >= 0.9 * code.item_count
