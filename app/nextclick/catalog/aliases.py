"""The other ids of each product, such as its SKUs, with a reverse index."""

from collections.abc import Sequence

import numpy as np

from nextclick.catalog.arrays import ensure_writable
from nextclick.catalog.column import CatalogColumn
from nextclick.catalog.dictionary import encode_keys
from nextclick_online_model.arrays import Array, StateDict
from nextclick_streams.events import AttributeValue


class AliasColumn(CatalogColumn):
    """An alias that several products claim belongs to none, so the result does not depend on entry order."""

    def __init__(self, state: StateDict | None = None) -> None:
        super().__init__("aliases", False, state)
        # By text code: the number of rows that claim the alias, and their sum, which is the row if there is one.
        self._claims = state["claims"] if state else np.zeros((1, 2), np.int64)

    def get_state_dict(self, row_count: int) -> StateDict:
        return super().get_state_dict(row_count) | {"claims": self._claims[: len(self.dictionary)]}

    def encode_keys(self, values: Sequence[AttributeValue]) -> list[str]:
        # Ids are opaque, so they are not normalised.
        return encode_keys(values)

    def set_codes(self, rows: Array, codes: Array, is_from_entry: Array) -> None:
        dictionary = self.dictionary
        self._count_claims(rows, self.codes[rows], -1)
        self._count_claims(rows, codes, 1)
        super().set_codes(rows, codes, is_from_entry)
        if self.dictionary is not dictionary:
            self._rebuild_claims()

    def select_rows(self, rows: Array) -> None:
        super().select_rows(rows)
        self._rebuild_claims()

    def find_owner_rows(self, aliases: Sequence[str]) -> Array:
        """Return the row of the product that has each of `aliases`, or 0."""
        return self.get_owner_rows(np.maximum(self.dictionary.keys.find_indices(aliases), 0))

    def get_owner_rows(self, text_codes: Array) -> Array:
        claims = self._claims[text_codes]
        return np.where(claims[:, 0] == 1, claims[:, 1], 0)

    def _count_claims(self, rows: Array, codes: Array, delta: int) -> None:
        has_aliases = codes > 0
        text_codes, lengths = self.dictionary.get_text_codes(codes[has_aliases])
        self._claims = claims = ensure_writable(self._claims, len(self.dictionary))
        np.add.at(claims[:, 0], text_codes, delta)
        np.add.at(claims[:, 1], text_codes, delta * np.repeat(rows[has_aliases], lengths))
        claims[0] = 0

    def _rebuild_claims(self) -> None:
        self._claims = np.zeros((len(self.dictionary), 2), np.int64)
        self._count_claims(np.arange(len(self.codes)), self.codes, 1)
