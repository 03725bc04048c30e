"""Maps a catalogue row to an entry's id, aliases, availability and attributes."""

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from nextclick_streams.events import AttributeValue, CatalogEntry
from nextclick_streams.mapping.availability import AvailabilityParser, parse_flag
from nextclick_streams.mapping.item_ids import ItemIdReader
from nextclick_streams.mapping.lists import (
    ListSplitter,
    SplitFunction,
    is_free_text,
    split_on_separator,
    split_plural,
    split_tokens,
)
from nextclick_streams.mapping.options import OptionReader
from nextclick_streams.mapping.paths import (
    Path,
    build_missing_value_error,
    decode_embedded_json,
    format_path,
    get_first_value,
)
from nextclick_streams.mapping.placeholders import MISSING
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.standard_attributes import StandardAttributes
from nextclick_streams.mapping.values import (
    Rejected,
    convert_attributes,
    format_keys,
    normalize_attribute_name,
)
from nextclick_streams.mapping.variants import add_variants, merge_aliases
from nextclick_streams.mapping.vendors import VendorColumns

_METAFIELD = re.compile(r" \(product\.metafields\..*\)$")
# Metadata fields of a stock update. An entry with only these is partial, so the item keeps its attributes.
_STOCK_METADATA_FIELDS = frozenset(
    ("updated_at", "updatedat", "modified_at", "timestamp", "ts", "warehouse", "location_id", "sku")
)


class EntryLayout:
    def __init__(self, columns: Sequence[str], settings: InputSettings) -> None:
        self.roles = roles = VendorColumns(columns)
        names, vendor = roles.names, roles.vendor
        self._missing = MISSING.union(settings.null_values)
        self._list_splitter = ListSplitter(settings.list_separator)
        self.ids = ItemIdReader(roles, settings)
        self.item_id = self.ids.paths
        # Setting `catalog_available` disables detection of other availability columns.
        self.available = names.resolve_paths(settings.catalog_available or ())
        self.availability = AvailabilityParser(
            roles if settings.catalog_available is None else VendorColumns(()), self._missing
        )
        self._get_nested_layout = lru_cache(16)(partial(EntryLayout, settings=settings))
        # Where the settings select the SKU as the item id, rows with one product id are variants.
        self._groups_by_product = (
            not vendor.variant_word
            and any(
                (column,) in self.item_id
                for column in roles.find_columns("sku") + roles.find_columns("aliases")
            )
            and self.ids.product_paths[:1] not in ((), self.item_id[:1])
        )
        self._deleted = names.resolve_aliases("deleted is_deleted")[:1]
        self._deleted_at = names.resolve_aliases("deleted_at")
        self._partial = names.resolve_aliases("partial")
        self._nested = names.resolve_aliases("attributes")
        self._aliases = names.resolve_aliases("aliases")
        self._titles = [(column,) for column in roles.find_columns("title")]
        self._variants = roles.find_columns("variants")
        # Kafka Connect's metadata fields start with two underscores.
        named_columns = [
            name for name in columns if isinstance(name, str) and name.strip() and name[:2] != "__"
        ]
        split_list = (
            partial(split_on_separator, vendor.list_separator) if vendor.list_separator else split_plural
        )
        self._options = OptionReader(named_columns, roles, split_list)
        # A vendor's fallback ids, and a title that serves as the id, remain attributes.
        id_paths = self.item_id if settings.catalog_item_id is not None else self.item_id[:1]
        groups = id_paths, self.available, self._deleted, self._partial, self._nested, self._aliases
        reserved_columns = {path[0] for paths in groups for path in paths if len(path) == 1}
        reserved_columns.difference_update(roles.find_columns("title") if vendor.name else ())
        reserved_columns.update(self._options.columns, roles.find_columns("children"))
        self._attributes = {
            column: normalize_attribute_name(_METAFIELD.sub("", column))
            for column in named_columns
            if column not in reserved_columns
        }
        split_functions = {
            column: split for column in self._attributes if (split := _get_split_function(column))
        }
        if settings.list_separator is None:
            split_functions |= dict.fromkeys(roles.find_columns("lists"), split_list)
        if vendor.escapes_skus or vendor.sku_separator:
            split_functions |= dict.fromkeys(self.ids.sku_columns, self._convert_skus)
        self._split_functions = {
            name: split_functions[column]
            for column, name in self._attributes.items()
            if column in split_functions
        }
        self.standard_attributes = StandardAttributes(roles, self._attributes, settings.decimal_mark)

    def describe_fields(self) -> dict[str, str]:
        fields = {
            "item_id": ", else ".join(map(format_path, self.item_id)),
            "available": ", ".join([*map(format_path, self.available), *self.availability.columns]),
        }
        for role in ("title", "price", "sale_price", "brand", "category", "image_url", "url", "group_id"):
            fields[role] = ", else ".join(self.roles.find_columns(role))
        if self.ids.has_aliases:
            fields["aliases"] = ", ".join([*self.ids.sku_columns, *self.roles.find_columns("aliases")])
        return {field: columns for field, columns in fields.items() if columns}

    def get_item_id(self, row: dict[str, Any]) -> str | None:
        return self.ids.get_id(self.item_id, row)

    def require_item_id(self, row: dict[str, Any]) -> str:
        if item_id := self.get_item_id(row):
            return item_id
        raise self.build_missing_id_error(row)

    def build_missing_id_error(self, row: dict[str, Any]) -> Rejected:
        if self.item_id:
            return build_missing_value_error("item_id", self.item_id, row)
        return Rejected(
            f"no item id among {format_keys(row)}; name its field in input.catalog_item_id", "no item_id"
        )

    def build_entry(self, item_id: str, row: dict[str, Any], partial: bool = False) -> CatalogEntry:
        values = {name: row[column] for column, name in self._attributes.items()}
        available = self._read_flag(self.available, row, "available") if self.available else None
        if self.availability.columns:
            available, recognized_columns = self.availability.parse_row(row)
            for column in recognized_columns:
                values.pop(self._attributes.get(column, ""), None)
        if self._nested and (nested := self._get_nested_attributes(row)):
            nested_available, recognized_columns = self._get_nested_layout(
                tuple(nested)
            ).availability.parse_row(nested)
            available = nested_available if available is None else available
            values |= {name: value for name, value in nested.items() if name not in recognized_columns}
        options = self._options.read_options(row) if self._options.columns else {}
        attributes = self._normalize_attributes(values, options, row)
        if partial := partial or bool(self._partial and self._read_flag(self._partial, row, "partial")):
            # In a partial entry, null removes the attribute.
            attributes |= {str(name): None for name, value in values.items() if value is None}
        elif available is not None and attributes and _STOCK_METADATA_FIELDS.issuperset(attributes):
            partial = True
        self.standard_attributes.add_attributes(attributes, row)
        deleted = bool(self._deleted or self._deleted_at) and self._is_deleted(row)
        entry = CatalogEntry(item_id, attributes, available, deleted, partial)
        # The SKU in an update of one variant must not replace the product's other aliases.
        if self.ids.has_aliases and (self._aliases or not partial):
            entry.aliases = merge_aliases(
                item_id, self.ids.get_aliases(row), self._get_variant_names(row, options)
            )
        if self._groups_by_product and "group_id" not in attributes:
            attributes["group_id"] = self.ids.get_id(self.ids.product_paths, row) or item_id
        return self._add_nested_variants(entry, row) if self._variants else entry

    def _get_variant_names(self, row: dict[str, Any], options: dict[str, AttributeValue]) -> list[str]:
        template = self.roles.vendor.variant_name
        if not (template and options and (title := get_first_value(self._titles, row, None, self._missing))):
            return []
        return self.ids.convert_ids(
            [template.format(title=title, options=" / ".join(map(str, options.values())))]
        )

    def _add_nested_variants(self, product: CatalogEntry, row: dict[str, Any]) -> CatalogEntry:
        """Add the prices, stock and ids of an array of variants, as shops' APIs and webhooks send it."""
        elements, variants = decode_embedded_json(row[self._variants[0]]), []
        for element in elements if isinstance(elements, list) else ():
            if isinstance(element, dict):
                fields = {name: value for name, value in element.items() if name not in self._variants}
                variant = self._get_nested_layout(tuple(fields)).build_entry("", fields)
                names = self._get_variant_names(
                    row, {"title": fields["title"]} if fields.get("title") else {}
                )
                ids = self.ids.convert_ids([fields.get("id"), fields.get("sku"), names])
                prices = {name: value for name, value in variant.attributes.items() if name == "price"}
                variants.append(CatalogEntry("", prices, variant.available, aliases=ids))
        return add_variants(product, variants) if variants else product

    def _convert_skus(self, text: str) -> AttributeValue:
        skus = self.ids.split_skus(text)
        return skus[0] if len(skus) == 1 else list(skus)

    def _get_nested_attributes(self, row: dict[str, Any]) -> dict[str, Any] | None:
        nested = decode_embedded_json(get_first_value(self._nested, row, None, self._missing))
        if nested is not None and not isinstance(nested, dict):
            raise Rejected("attributes is no object; write an object of names and values", "bad attributes")
        return nested

    def _is_deleted(self, row: dict[str, Any]) -> bool:
        deleted_at = get_first_value(self._deleted_at, row, None, self._missing)
        is_set = deleted_at not in (None, 0, "0", "0000-00-00 00:00:00")
        return self._read_flag(self._deleted, row, "deleted") or is_set

    def _read_flag(self, paths: tuple[Path, ...], row: dict[str, Any], field: str) -> bool | None:
        value = get_first_value(paths, row, None, self._missing)
        return None if value is None else parse_flag(value, field)

    def _normalize_attributes(
        self, values: dict[str, Any], options: dict[str, AttributeValue], row: dict[str, Any]
    ) -> dict[str, AttributeValue]:
        for name, split in self._split_functions.items():
            if isinstance(text := values.get(name), str):
                values[name] = split(text)
        if self._options.columns:
            for name, value in (self._options.read_packed_attributes(row) | options).items():
                if values.get(name) in (None, ""):
                    values[name] = value
        return self._list_splitter.split_attributes(convert_attributes(values, self._missing))


def _get_split_function(column: str) -> SplitFunction | None:
    """Return a split function if the header `column` declares a multi-valued type, else None."""
    if column.lower().endswith((":token_seq", ":float_seq")) and not is_free_text(column):
        return split_tokens
    if _METAFIELD.search(column) and ".shopify." in column:
        return split_plural
    return None
