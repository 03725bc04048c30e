"""Item content features: mined values, other attribute values, and title tokens."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import repeat

from nextclick.catalog.catalog import Catalog
from nextclick_streams.mapping.values import normalize_attribute_name

MAX_WORDS, MAX_FEATURES = 24, 48
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# `\w` would split Indic words at vowel signs, so tokens are delimited by whitespace and punctuation.
_SEPARATORS = r"\s!-/:-@\[-`{-\xbf" + "\u060c\u0964\u2000-\u2bff\u3000-\u3004\u3008-\u303f"
_WORD = re.compile(f"([{_UNSPACED_SCRIPTS}]+)|([^{_SEPARATORS}{_UNSPACED_SCRIPTS}]+)")


def tokenize_text(text: str) -> list[str]:
    """Return the distinct tokens of `text` in order. Scripts without spaces yield character bigrams."""
    tokens: list[str] = []
    for run, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        tokens += [run[start : start + 2] for start in range(max(len(run) - 1, 1))] if run else [word]
    return list(dict.fromkeys(tokens))


def build_value_names(attribute: str, labels: Iterable[str | None]) -> list[str]:
    """Prefix `labels` with `attribute`, since all attributes share one index. Title tokens have an empty prefix."""
    return [f"{attribute}\0{label}" for label in labels]


def extract_feature_names(item_ids: Sequence[str], catalog: Catalog, mined: Sequence[str]) -> list[list[str]]:
    """Return each item's title tokens, and its attribute values that the `mined` columns do not contain."""
    features: list[list[str]] = [[] for _ in item_ids]
    requested = catalog.settings.attributes
    names = [
        name
        for name in catalog.content_attributes
        if requested is None or normalize_attribute_name(name) in map(normalize_attribute_name, requested)
    ]
    if (title := catalog.find_attribute_by_role("title")) in names:
        for item_features, texts in zip(features, catalog.get_value_lists(item_ids, title), strict=True):
            item_features += build_value_names("", tokenize_text(" ".join(texts))[:MAX_WORDS])
    for name in names:
        column = catalog.find_column(name)
        if name == title or not column or column.is_numeric or (column.is_near_unique and name not in mined):
            continue
        codes, labels = catalog.encode_mined_values(item_ids, name) if name in mined else (None, [])
        mined_values = repeat(None) if codes is None else map([*labels, None].__getitem__, codes.tolist())
        for item_features, values, mined_value in zip(
            features, catalog.get_value_lists(item_ids, name), mined_values, strict=False
        ):
            if values and values != (mined_value,):
                item_features += build_value_names(
                    name, dict.fromkeys(value for value in values if value != mined_value)
                )
    return [item_features[:MAX_FEATURES] for item_features in features]
