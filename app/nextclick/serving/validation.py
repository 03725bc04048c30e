"""Validates rules against the catalogue, with a fix in each error message."""

import difflib
from collections.abc import Iterable, Iterator

from nextclick.catalog.catalog import Catalog
from nextclick.catalog.values import ITEM_ID, parse_datetime
from nextclick.settings import Settings
from nextclick.settings.rules import Rules
from nextclick_streams.errors import UserError
from nextclick_streams.mapping.amounts import parse_amount
from nextclick_streams.mapping.availability import STOCK_NAMES
from nextclick_streams.mapping.values import normalize_name

_TYPO_SIMILARITY = 0.76
_VALUE_SAMPLE_SIZE = 1_000
_ITEM_ID_ALIASES = {"id", "item", "itemid", "productid", "articleid", "sku"}
_STOCK_ALIASES = set(
    map(normalize_name, f"available availability in_stock stock_status {STOCK_NAMES}".split())
)


def validate_attribute_names(names: Iterable[str], catalog: Catalog, location: str) -> None:
    """Raise `UserError` for a likely typo in `names`. Other unknown names pass, since items may gain them later."""
    for name in names:
        if name != ITEM_ID and not catalog.find_column(name):
            if normalize_name(name) in _ITEM_ID_ALIASES:
                raise UserError(f"{location}: no item has the attribute {name!r}; for ids, write {ITEM_ID!r}")
            if normalize_name(name) in _STOCK_ALIASES:
                raise UserError(
                    f"{location}: {name!r} decides availability and is no attribute; leave it out, "
                    "since only items in stock are recommended"
                )
            for match in difflib.get_close_matches(name[:200], catalog.all_attributes, 1, _TYPO_SIMILARITY):
                raise UserError(
                    f"{location}: no item has the attribute {name!r}; did you mean {match!r}? "
                    + catalog.table.attributes.describe_names()
                )


def describe_unknown_names(names: Iterable[str], catalog: Catalog, location: str) -> list[str]:
    """Return a warning for each of `names` that no item has."""
    return [
        f"{location}: no item has the attribute {name[:60]!r}. {catalog.table.attributes.describe_names()}"
        for name in sorted(names)
        if name != ITEM_ID and not catalog.find_column(name)
    ]


def iter_configured_rules(settings: Settings) -> Iterator[tuple[str, Rules]]:
    """Yield each set of rules in `settings` with its key path."""
    yield "rules", settings.rules
    for section in ("placements", "variants", "campaigns"):
        for name, entry in getattr(settings, section).items():
            if entry.rules:
                yield f"{section}.{name}.rules", entry.rules


def validate_rules(rules: Rules, catalog: Catalog, location: str = "rules") -> None:
    validate_attribute_names(sorted(rules.attributes), catalog, location)
    for rule in ("only_containing", "without_containing", "same_as_source", "different_from_source"):
        if ITEM_ID in getattr(rules, rule):
            raise UserError(f"{location}: {rule} takes no {ITEM_ID!r}; use only, without or blocked")
    for rule, bounds in (("at_least", rules.at_least), ("at_most", rules.at_most)):
        for name, bound in bounds.items():
            if hint := _get_bound_hint(name, bound, catalog):
                raise UserError(f"{location}: {rule} of {name!r} is {bound!r}, but {hint}")


def _get_bound_hint(name: str, bound: float | str, catalog: Catalog) -> str | None:
    if name == ITEM_ID:
        return "ids have no order; use only, without or blocked"
    column = catalog.find_column(name)
    values = column.sample_texts(_VALUE_SAMPLE_SIZE) if column else []
    dates = any(map(parse_datetime, values)) if isinstance(bound, str) else None
    amounts = not dates and any(parse_amount(value) is not None for value in values)
    if not values or dates or (amounts and not isinstance(bound, str)):
        return None
    if amounts:
        return f"it holds numbers such as {values[0]!r}; write the bound as a number"
    if any(map(parse_datetime, values)):
        return "it holds dates; write the bound like 2024-01-31"
    return f"it holds text such as {values[0][:60]!r}; use only or without, or send numbers or ISO dates"
