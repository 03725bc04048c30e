"""Merges tables that have several rows per product: one per variant, image or update."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from itertools import chain
from typing import Any

from msgspec.structs import replace

from nextclick_streams.events import AttributeValue, CatalogEntry
from nextclick_streams.mapping.amounts import convert_amount
from nextclick_streams.mapping.lists import is_free_text
from nextclick_streams.mapping.names import split_words
from nextclick_streams.mapping.paths import Path
from nextclick_streams.mapping.vendors import VendorColumns

Row = dict[str, Any]
# The column values that distinguish a variant from the product's other variants.
VariantKey = tuple[str, ...]

_VARIANT_NAMES = (
    "variant_id variant_sku variant variation_id sku barcode option1_value option2_value option3_value "
    "size color colour option_value_1 option_value_2 option_value_3"
)
_SKU_NAMES = ("variant_id", "variant_sku", "sku")
# Words that mark per-variant columns. Their empty cells are not inherited from the first row.
_PER_VARIANT_WORDS = {"variant", "inventory"}
# Words that mark single-valued attributes. The product takes the first variant's value.
_SINGLE_VALUE_WORDS = {"image", "weight", "grams", "position", "updated", "created", "group"}
_PRICE_WORDS = {"price", "cost", "preis", "angebotspreis", "tarif", "precio", "prezzo", "prijs", "actieprijs"}


class VariantRows:
    """Fills variant rows from the product's first row, the only one that has product fields in Shopify's export."""

    def __init__(self, columns: Sequence[str], roles: VendorColumns, product_paths: Sequence[Path]) -> None:
        handles = roles.names.find_columns("handle url_handle")
        self._id_columns = handles[:1] or [str(path[0]) for path in product_paths]
        self._product_column, self._omits_repeated_ids = self._id_columns[0], roles.vendor.omits_repeated_ids
        self._key_columns = [
            name for name in roles.names.find_columns(_VARIANT_NAMES) if name != self._product_column
        ]
        variant_columns = {name for name in columns if _PER_VARIANT_WORDS.intersection(split_words(name))} - {
            self._product_column
        }
        self._per_variant_columns = {
            name for name in variant_columns if "image" not in split_words(name)
        }.union(self._key_columns, roles.find_columns("sale_price"))
        self._first_row: Row = {}

    def get_variant_key(self, row: Row) -> VariantKey:
        return tuple([str(row[name]) for name in self._key_columns]) if self._key_columns else ()

    def fill_row(self, row: Row) -> Row | None:
        """Return `row` with empty product cells filled from the first row, or None for an image-only row."""
        first = self._first_row
        is_continued = (
            self._omits_repeated_ids and first and all(_is_empty(row[name]) for name in self._id_columns)
        )
        if not is_continued and (
            not self._key_columns
            or _is_empty(row[self._product_column])
            or row[self._product_column] != first.get(self._product_column)
        ):
            self._first_row = row
            return row
        if all(_is_empty(row[name]) for name in self._per_variant_columns) and not all(
            _is_empty(first[n]) for n in self._per_variant_columns
        ):
            return None
        return {
            name: first[name] if _is_empty(cell) and name not in self._per_variant_columns else cell
            for name, cell in row.items()
        }


def merge_rows(rows: Iterable[tuple[CatalogEntry, VariantKey]]) -> list[CatalogEntry]:
    """Return one entry per product. A later row with the same variant key updates that variant."""
    first_rows: dict[str, tuple[CatalogEntry, VariantKey]] = {}
    variants_by_item: dict[str, dict[VariantKey, CatalogEntry]] = {}
    for entry, variant in rows:
        first, first_variant = first_rows.setdefault(entry.item_id, (entry, variant))
        if first is not entry:
            variants = variants_by_item.setdefault(entry.item_id, {first_variant: first})
            variants[variant] = _apply_update(variants[variant], entry) if variant in variants else entry
    return [
        merge_variants(list(variants_by_item[item_id].values())) if item_id in variants_by_item else entry
        for item_id, (entry, _) in first_rows.items()
    ]


def merge_feed_variants(feed: list[CatalogEntry]) -> list[CatalogEntry]:
    """Merge variants in a non-tabular `feed`.

    Entries with one item id are variants if all have a SKU and the SKUs differ.
    """
    repeated = {item_id for item_id, count in Counter(entry.item_id for entry in feed).items() if count > 1}
    skus: dict[str, set[str | None]] = {item_id: set() for item_id in repeated}
    for entry in feed if repeated else ():
        if entry.item_id in repeated:
            skus[entry.item_id].add(_get_sku(entry))
    products = {
        item_id for item_id, item_skus in skus.items() if len(item_skus) > 1 and None not in item_skus
    }
    variants = ((entry, (str(_get_sku(entry)),)) for entry in feed if entry.item_id in products)
    return (
        [entry for entry in feed if entry.item_id not in products] + merge_rows(variants)
        if products
        else feed
    )


def merge_variants(variants: list[CatalogEntry]) -> CatalogEntry:
    """Return a product with the values and aliases of all `variants`, available if any is, at their lowest price."""
    variants = [variant for variant in variants if not variant.deleted] or variants
    values: dict[str, list[AttributeValue]] = {}
    for variant in variants:
        for name, value in variant.attributes.items():
            values.setdefault(name, []).append(value)
    # Nobody can pay the price of a variant that is not on sale.
    offers = [variant.attributes for variant in variants if variant.available is not False]
    if prices := [attributes["price"] for attributes in offers if "price" in attributes]:
        values["price"] = prices
    availabilities = [variant.available for variant in variants if variant.available is not None]
    alias_lists = [variant.aliases for variant in variants if variant.aliases is not None]
    return CatalogEntry(
        variants[0].item_id,
        {name: _merge_values(name, variant_values) for name, variant_values in values.items()},
        any(availabilities) if availabilities else None,
        variants[0].deleted,
        all(variant.partial for variant in variants),
        merge_aliases(variants[0].item_id, *alias_lists) if alias_lists else None,
    )


def add_variants(
    product: CatalogEntry, variants: list[CatalogEntry], separate_ids: Set[str] = frozenset()
) -> CatalogEntry:
    """Return `product` with the price, stock and further attributes of `variants`. A hidden product stays hidden.

    The ids of the variants become aliases, except for `separate_ids`, which are items of their own.
    """
    merged = merge_variants(variants)
    attributes = product.attributes | {
        name: value
        for name, value in merged.attributes.items()
        if name == "price" or (name not in product.attributes and name != "group_id")
    }
    available = (
        product.available if product.available is False or merged.available is None else merged.available
    )
    variant_ids = (
        [variant.item_id, *(variant.aliases or ())]
        for variant in variants
        if variant.item_id not in separate_ids
    )
    aliases = merge_aliases(product.item_id, product.aliases or (), *variant_ids)
    return replace(product, attributes=attributes, available=available, aliases=aliases)


def inherit_from_product(variant: CatalogEntry, product: CatalogEntry, group_id: str) -> CatalogEntry:
    """Return `variant` as an item of its own, described by `product` and hidden with it."""
    return replace(
        variant,
        attributes=product.attributes | variant.attributes | {"group_id": group_id},
        available=False if product.available is False else variant.available,
    )


def merge_aliases(item_id: str, *alias_lists: Iterable[str]) -> list[str]:
    return [alias for alias in dict.fromkeys(chain(*alias_lists)) if alias and alias != item_id]


def _is_price(name: str) -> bool:
    return not _PRICE_WORDS.isdisjoint(split_words(name))


def _get_sku(entry: CatalogEntry) -> str | None:
    return next((str(entry.attributes[name]) for name in _SKU_NAMES if entry.attributes.get(name)), None)


def _apply_update(earlier: CatalogEntry, later: CatalogEntry) -> CatalogEntry:
    """Return `earlier` updated with `later`. An empty cell in `later` keeps the earlier value."""
    if earlier.deleted:
        return later
    available = earlier.available if later.available is None else later.available
    attributes = earlier.attributes | later.attributes
    partial, aliases = earlier.partial and later.partial, later.aliases or earlier.aliases
    return CatalogEntry(later.item_id, attributes, available, later.deleted, partial, aliases)


def _merge_values(name: str, values: list[AttributeValue]) -> AttributeValue:
    if (
        values.count(values[0]) == len(values)
        or is_free_text(name)
        or _SINGLE_VALUE_WORDS.intersection(split_words(name))
    ):
        return values[0]
    if _is_price(name):
        return min(values, key=lambda value: convert_amount(value) or float("inf"))
    flat = (element for value in values for element in (value if isinstance(value, list) else [value]))
    return [element for element in dict.fromkeys(flat) if element is not None]


def _is_empty(cell: Any) -> bool:
    return cell is None or cell == ""
