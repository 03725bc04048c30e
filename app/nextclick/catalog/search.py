"""Keyword search over item ids, titles, brands and categories."""

import re
import unicodedata
from itertools import compress

import numpy as np
from numpy.dtypes import StringDType

from nextclick.catalog.dictionary import ValueDictionary
from nextclick.catalog.index import CatalogIndex
from nextclick.catalog.updates import DELETED
from nextclick_online_model.arrays import Array
from nextclick_online_model.data.id_table import IdTable

# Accents, and apostrophes of any shape: "mens" finds "Men\u2019s".
_IGNORED_CHARACTERS = re.compile("[\u0300-\u036f'`\u00b4\u02bc\u2018\u2019]")
# Letters and punctuation that Unicode does not decompose.
_REPLACEMENTS = str.maketrans(
    {"\u00f8": "o", "\u00e6": "ae", "\u0153": "oe", "\u0142": "l", "\u0111": "d", "\u0131": "i"}
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2010\u2013\u2014", "-")
)


def fold_text(text: str) -> str:
    """Remove the differences of letter case, accents and quote shapes."""
    if text.isascii():
        return text.lower().replace("'", "").replace("`", "")
    decomposed = unicodedata.normalize("NFKD", text.replace("\u00b4", "")).casefold()
    return _IGNORED_CHARACTERS.sub("", decomposed).translate(_REPLACEMENTS)


class ItemSearch:
    """Searches a snapshot of the catalogue, so it is safe while another thread writes."""

    def __init__(self, index: CatalogIndex) -> None:
        self._index = index
        # An id table, and the folded form of its first ids.
        self._folded_ids: tuple[IdTable | None, Array] = None, np.empty(0, StringDType())

    def search_items(self, text: str, limit: int, offset: int) -> tuple[list[str], int]:
        """Return a page of the ids that contain every word of `text`, and the number of all such ids.

        An id or a title that equals `text` comes first, and the others follow by visitor count.
        """
        words, index = fold_text(text).split(), self._index
        version, item_rows, row_ids = index.version, index.rows, index.row_ids
        ids, is_listed, rows, is_exact = self._find_rows(text, words)
        counts, unlisted_ids = np.zeros(len(rows)), []
        if version is not None and row_ids is ids:
            visitor_counts = version.visitor_counts[: len(item_rows)]
            item_rows = item_rows[: len(visitor_counts)]
            counts = np.bincount(item_rows, visitor_counts, len(is_listed))[rows]
            # Without a catalogue entry, only the model has an item's id.
            items = np.flatnonzero(~is_listed.take(item_rows, mode="clip") & (visitor_counts > 0))
            names = version.get_item_ids(items).tolist()
            folded = np.array([fold_text(name or "") for name in names], StringDType())
            is_match = np.ones(len(items), bool)
            for word in words:
                is_match &= np.strings.find(folded, word) >= 0
            unlisted_ids = list(compress(names, is_match))
            counts = np.append(counts, visitor_counts[items[is_match]])
            is_exact = np.append(is_exact, folded[is_match] == " ".join(words))
        page = np.lexsort((-counts, ~is_exact))[offset : offset + limit].tolist()
        return [ids[rows[n]] if n < len(rows) else unlisted_ids[n - len(rows)] for n in page], len(counts)

    def _find_rows(self, text: str, words: list[str]) -> tuple[IdTable, Array, Array, Array]:
        """Return (the id table, the mask of listed rows, the matching rows, which of these match exactly)."""
        catalog = self._index.catalog
        with catalog.write_lock:
            ids, row_count = catalog.table.ids, len(catalog.table)
            is_listed = catalog.table.statuses[:row_count] > DELETED
            snapshots: dict[str, tuple[ValueDictionary, Array]] = {
                role: (column.dictionary, column.codes[:row_count].copy())
                for role in ("title", "brand", "category")
                if (column := catalog.find_column(catalog.find_attribute_by_role(role) or ""))
            }
            exact_row = catalog.table.get_row(*catalog.resolve_ids([text.strip()]))
        folded_ids = self._fold_ids(ids, row_count)
        is_exact = folded_ids == " ".join(words)
        word_masks = [np.strings.find(folded_ids, word) >= 0 for word in words]
        for role, (dictionary, codes) in snapshots.items():
            texts = dictionary.map_texts("folded", fold_text, StringDType())
            for word, mask in zip(words, word_masks, strict=True):
                mask |= dictionary.match_texts(np.strings.find(texts, word) >= 0)[codes]
            if role == "title" and words:
                is_exact |= dictionary.match_texts(texts == " ".join(words))[codes]
        is_exact[exact_row] = True
        rows = np.flatnonzero(is_listed & (is_exact | np.logical_and.reduce(word_masks)))
        return ids, is_listed, rows, is_exact[rows]

    def _fold_ids(self, ids: IdTable, count: int) -> Array:
        cached_ids, folded = self._folded_ids
        folded = folded if cached_ids is ids else folded[:0]
        if len(folded) < count:
            folded = np.append(
                folded, np.array(list(map(fold_text, ids[len(folded) : count])), StringDType())
            )
        self._folded_ids = ids, folded
        return folded[:count]
