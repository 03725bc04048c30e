"""Reads the id and the aliases of a catalogue row."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from nextclick_streams.mapping.names import CATALOG_ID_NAMES
from nextclick_streams.mapping.paths import Path, decode_embedded_json, get_first_value
from nextclick_streams.mapping.placeholders import ITEM_PLACEHOLDERS
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import Rejected, convert_id, is_missing
from nextclick_streams.mapping.vendors import VendorColumns


class ItemIdReader:
    def __init__(self, roles: VendorColumns, settings: InputSettings) -> None:
        names, self._vendor = roles.names, roles.vendor
        self._placeholders = ITEM_PLACEHOLDERS.union(settings.null_values)
        # The product's own id. It differs from the item id if the settings select variants as items.
        self.product_paths = (
            names.resolve_aliases("item_id product_id")[:1]
            or tuple((column,) for column in roles.find_columns("item_id"))
            or names.resolve_aliases(CATALOG_ID_NAMES)[:1]
        )
        if settings.catalog_item_id is not None:
            self.paths = names.resolve_paths(settings.catalog_item_id)
        else:
            # The item column configured for clicks usually has the same name in the catalogue.
            self.paths = names.resolve_paths(settings.item_id or ())[:1] or self.product_paths
        self.sku_columns = roles.find_columns("sku")
        self._alias_columns = roles.find_columns("aliases")
        self.has_aliases = any((column,) not in self.paths for column in self._alias_columns) or any(
            self._vendor.sku_separator or self.paths != ((column,),) for column in self.sku_columns
        )

    def get_id(self, paths: tuple[Path, ...], row: dict[str, Any]) -> str | None:
        for path in paths:
            value = get_first_value((path,), row, None, self._placeholders)
            if isinstance(value, str) and path[0] in self.sku_columns:
                value = next(iter(self.split_skus(value)), None)
            if value is not None:
                return convert_id(value, "item_id")
        return None

    def split_skus(self, text: str) -> list[str]:
        text = text.removeprefix("'") if self._vendor.escapes_skus else text
        skus = (
            map(str.strip, text.split(self._vendor.sku_separator)) if self._vendor.sku_separator else [text]
        )
        return [sku for sku in skus if sku]

    def get_skus(self, row: dict[str, Any]) -> list[str]:
        cells = (row[column] for column in self.sku_columns)
        return self.convert_ids(self.split_skus(cell) if isinstance(cell, str) else cell for cell in cells)

    def get_aliases(self, row: dict[str, Any]) -> list[str]:
        return self.get_skus(row) + self.convert_ids(
            decode_embedded_json(row[name]) for name in self._alias_columns
        )

    def convert_ids(self, cells: Iterable[Any]) -> list[str]:
        """Return the valid ids in `cells`, which are values or lists. An invalid alias costs no product its entry."""
        ids = []
        for cell in cells:
            for value in cell if isinstance(cell, list) else [cell]:
                if not is_missing(value, self._placeholders):
                    with suppress(Rejected):
                        ids.append(convert_id(value, "aliases"))
        return ids
