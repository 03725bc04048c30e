"""Assembles products from a table that has rows for variants, images, store views and updates, in any order."""

import re
from collections import defaultdict
from typing import Any

from nextclick_streams.events import CatalogEntry
from nextclick_streams.mapping.amounts import parse_amount
from nextclick_streams.mapping.entry_layout import EntryLayout
from nextclick_streams.mapping.standard_attributes import AMOUNT_ROLES
from nextclick_streams.mapping.values import Rejected, normalize_name
from nextclick_streams.mapping.variants import (
    Row,
    VariantKey,
    VariantRows,
    add_variants,
    inherit_from_product,
    merge_rows,
)
from nextclick_streams.readers.decimal_marks import infer_table_decimal_mark
from nextclick_streams.readers.tables import InputTable, iter_frame_rows

_TOTALS = {"Total", "TOTAL", "Totals", "Grand Total", "Grand total", "Sum", "Summe", "Gesamt"}


class ProductReader:
    """Interprets the table's `Vendor`. If `keeps_variants`, variants are items too, grouped by their product."""

    def __init__(self, table: InputTable, layout: EntryLayout, keeps_variants: bool) -> None:
        self._table, self._layout, self._keeps_variants = table, layout, keeps_variants
        roles, self._vendor = layout.roles, layout.roles.vendor
        self._row_type, self._store_view, self._parent, self._children = (
            next(iter(roles.find_columns(role)), "")
            for role in ("row_type", "store_view", "parent", "children")
        )
        # Magento marks a variant by hiding it, which says nothing about its stock.
        self._hides_variants = self._row_type in layout.availability.columns
        self._variant_rows = VariantRows(table.columns, roles, layout.ids.product_paths or layout.item_id)
        self._rows: list[tuple[CatalogEntry, VariantKey]] = []
        self._supplements: list[CatalogEntry] = []
        # By reference, which is `id:ID` or a SKU.
        self._products: dict[str, CatalogEntry] = {}
        self._variants_by_parent = defaultdict[str, list[CatalogEntry]](list)
        self._child_skus: dict[str, list[str]] = {}
        # (line, error, entry) of products that are valid without an item id only if their variants have one.
        self._unnamed_products: list[tuple[int, Rejected, CatalogEntry]] = []

    def read_products(self) -> list[CatalogEntry]:
        table, standard = self._table, self._layout.standard_attributes
        amount_columns = [column for role in AMOUNT_ROLES for column in self._layout.roles.find_columns(role)]
        for frame in table.frames or ():
            if not standard.decimal_mark:
                standard.decimal_mark = infer_table_decimal_mark(frame, amount_columns, table.report)
            table.report.rows += len(frame)
            for line, cells in iter_frame_rows(frame):
                try:
                    self._add_row(line, cells)
                    table.report.accepted += 1
                except Rejected as error:
                    table.reject_row(line, error)
        entries = {entry.item_id: entry for entry in merge_rows(self._rows)}
        for supplement in self._supplements:
            product = entries.setdefault(supplement.item_id, supplement)
            product.attributes |= {
                name: value for name, value in supplement.attributes.items() if name not in product.attributes
            }
        self._attach_variants(entries)
        return list(entries.values())

    def _add_row(self, line: int, cells: Row) -> None:
        layout, vendor = self._layout, self._vendor
        row_type = normalize_name(str(cells[self._row_type] or "")) if self._row_type else ""
        if (row_type and row_type == vendor.supplement_word) or (
            self._store_view and cells[self._store_view]
        ):
            if item_id := layout.get_item_id(cells):
                self._supplements.append(layout.build_entry(item_id, cells))
        elif row_type and vendor.variant_word in row_type:
            self._add_variant(self._variant_rows.fill_row(cells) or cells)
        elif row := self._variant_rows.fill_row(cells):
            item_id = layout.get_item_id(row) if vendor.variant_word else layout.require_item_id(row)
            entry = layout.build_entry(item_id or "", row)
            if _is_row_of_totals(entry.item_id, row):
                raise Rejected(f"the row {item_id!r} adds up the others, and is no item", "row of totals")
            if item_id:
                self._rows.append((entry, self._variant_rows.get_variant_key(row)))
            else:
                self._unnamed_products.append((line, layout.build_missing_id_error(row), entry))
            if vendor.variant_word:
                self._register_product(entry, row)

    def _register_product(self, entry: CatalogEntry, row: Row) -> None:
        reference = self._get_id_reference(row)
        self._products |= dict.fromkeys([reference, *self._layout.ids.get_skus(row)], entry)
        if self._children and row[self._children]:
            self._child_skus[reference] = re.findall(self._vendor.child_pattern, str(row[self._children]))

    def _add_variant(self, row: Row) -> None:
        structure_columns = filter(None, (self._parent, self._row_type if self._hides_variants else ""))
        entry = self._layout.build_entry(
            self._layout.get_item_id(row) or "", row | dict.fromkeys(structure_columns)
        )
        if self._parent:
            reference = re.sub(r"^id:\s+", "id:", str(row[self._parent] or "").removeprefix("'"))
        else:
            reference = self._get_id_reference(row)
        self._variants_by_parent[reference].append(entry)

    def _get_id_reference(self, row: dict[str, Any]) -> str:
        return f"id:{self._layout.ids.get_id(self._layout.ids.product_paths, row)}"

    def _attach_variants(self, entries: dict[str, CatalogEntry]) -> None:
        # By identity, since a product may have no item id.
        families: dict[int, tuple[CatalogEntry, str, list[CatalogEntry]]] = {}
        listed_references = {f"id:{sku}" for skus in self._child_skus.values() for sku in skus}
        for reference, variants in self._variants_by_parent.items():
            if product := self._products.get(reference):
                families.setdefault(id(product), (product, reference, []))[2].extend(variants)
            elif reference not in listed_references:
                for orphan in filter(lambda variant: variant.item_id, variants):
                    orphan.available = False if self._hides_variants else orphan.available
                    entries.setdefault(orphan.item_id, orphan)
        for reference, skus in self._child_skus.items():
            product = self._products[reference]
            variants = families.setdefault(id(product), (product, reference, []))[2]
            for sku in skus:
                variants += self._variants_by_parent.get(f"id:{sku}", ())
                if standalone := entries.get(sku):  # a variant that also has its own page
                    standalone.attributes["group_id"] = product.item_id
                    variants.append(standalone)
        for product, reference, variants in families.values():
            self._add_family(entries, entries.get(product.item_id, product), reference, variants)
        for line, error, product in self._unnamed_products:
            if id(product) not in families:
                self._table.report.accepted -= 1
                self._table.reject_row(line, error)

    def _add_family(
        self,
        entries: dict[str, CatalogEntry],
        product: CatalogEntry,
        reference: str,
        variants: list[CatalogEntry],
    ) -> None:
        for variant in variants if self._keeps_variants and not self._hides_variants else ():
            if variant.item_id and variant.item_id not in entries:
                entries[variant.item_id] = inherit_from_product(
                    variant, product, product.item_id or reference
                )
        if product.item_id and variants:
            # A variant that is an item of its own is no alias.
            separate_ids = {variant.item_id for variant in variants if variant.item_id in entries} - {
                product.item_id
            }
            entries[product.item_id] = add_variants(product, variants, separate_ids)


def _is_row_of_totals(item_id: str, row: Row) -> bool:
    cells = (str(cell) for cell in row.values() if cell not in (None, "", item_id))
    return item_id in _TOTALS and all(parse_amount(cell) is not None for cell in cells)
