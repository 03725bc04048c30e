"""Parses a `RecommendationRequest` from a URL query string."""

from typing import Any
from urllib.parse import unquote_plus

import msgspec

from nextclick.catalog.values import ITEM_ID
from nextclick.serving.request import RecommendationRequest
from nextclick.settings import convert_validated, suggest_name
from nextclick.settings.placements import ListLength, Offset
from nextclick.settings.rules import Exclude
from nextclick_online_model.settings import Goal, Kind
from nextclick_streams.errors import UserError

_SCALAR_PARAMETERS = {"visitor_id", "k", "offset", "kind", "goal", "placement"}
_SCALAR_RULES = {"exclude", "exclude_bought", "explore", "diversity"}
_LIST_RULES = {"same_as_source", "different_from_source"}
_LIST_PARAMETERS = {"items", "candidates", "fields"}
_PAIR_FORMATS = {
    "only": "ATTRIBUTE:VALUE",
    "without": "ATTRIBUTE:VALUE",
    "only_containing": "ATTRIBUTE:TEXT",
    "without_containing": "ATTRIBUTE:TEXT",
    "at_least": "ATTRIBUTE:BOUND",
    "at_most": "ATTRIBUTE:BOUND",
    "max_per": "ATTRIBUTE:COUNT",
    "boost": "ATTRIBUTE:VALUE:FACTOR",
    "pin": "ITEM:POSITION",
}
# The type and the description of each parameter, for the API's documentation.
QUERY_PARAMETERS: dict[str, tuple[Any, str]] = {
    "visitor_id": (str, "Use this visitor's open session and history."),
    "item_id": (list[str], "The session's items, oldest first. They follow a visitor's open session."),
    "items": (list[str], "Another name for item_id."),
    "k": (ListLength, "The number of items."),
    "offset": (Offset, "The number of leading items to skip."),
    "kind": (Kind, "The kind of list."),
    "goal": (Goal, "The event type to predict."),
    "placement": (str, "The name of a configured kind, goal, k and rules."),
    "candidates": (list[str], "Order exactly these items."),
    "fields": (list[str], "Attributes to return with each item."),
    **{name: (list[str], pair_format) for name, pair_format in _PAIR_FORMATS.items()},
    "only": (list[str], "ATTRIBUTE:VALUE. Repeat an attribute to allow several values."),
    "same_as_source": (list[str], "Attributes whose value an item must share with the source."),
    "different_from_source": (list[str], "Attributes whose value an item must not share with the source."),
    "blocked": (list[str], "Items never to recommend."),
    "exclude": (Exclude, "Which of the session's own items to exclude."),
    "exclude_bought": (bool, "Exclude the items that the visitor has bought."),
    "explore": (float, "The fraction of lists whose last position goes to an item without clicks."),
    "diversity": (float, "From 0 to 1: the weight of dissimilarity to the items ranked above."),
}
PARAMETERS = frozenset(QUERY_PARAMETERS)


def parse_query(query: str) -> RecommendationRequest:
    """Parse `query`, which is percent-encoded and has no leading `?`."""
    items: list[str] = []
    request: dict[str, Any] = {"items": items}
    rules: dict[str, Any] = {}
    for parameter in filter(None, query.split("&")):
        name, _, value = parameter.partition("=")
        if "%" in parameter or "+" in parameter:
            name, value = unquote_plus(name), unquote_plus(value)
        if name == "item_id":
            items.append(value)
        elif name in _SCALAR_PARAMETERS:
            _set_unique_value(request, name, value, name)
        elif name in _SCALAR_RULES:
            _set_unique_value(rules, name, value, name)
        elif name in _LIST_PARAMETERS:
            request.setdefault(name, []).extend(filter(None, value.split(",")))
        elif name in _LIST_RULES:
            rules.setdefault(name, []).extend(filter(None, value.split(",")))
        elif name == "blocked":
            rules.setdefault(name, []).extend(_split_ids(value))
        elif name in _PAIR_FORMATS:
            _add_pair(rules.setdefault(name, {}), name, value)
        else:
            raise UserError(f"query: unknown parameter {name[:60]!r}; {suggest_name(name[:60], PARAMETERS)}")
    if rules:
        request["rules"] = rules
    try:
        return msgspec.convert(request, RecommendationRequest, strict=False)
    except msgspec.ValidationError:
        # Slow path: convert again to raise an error with a hint.
        return convert_validated(request, RecommendationRequest, "query")


def _split_ids(text: str) -> list[str]:
    """Return `text` and its comma-separated parts. An id may contain a comma, and unknown ids are harmless."""
    return list(filter(None, dict.fromkeys([text, *text.split(",")])))


def _set_unique_value(values: dict[str, Any], key: str, value: str, name: str) -> None:
    if values.setdefault(key, value) != value:
        raise UserError(f"query: {name} is given twice, with different values; give it once")


def _add_pair(rule: dict[str, Any], name: str, text: str) -> None:
    # Values and ids may contain colons; attribute names and numbers do not.
    key, _, value = text.rpartition(":") if name == "pin" else text.partition(":")
    label, _, factor = value.rpartition(":")
    if not key or not value or (name == "boost" and not label):
        raise UserError(f"query: {name} is {text[:60]!r}; write it as {name}={_PAIR_FORMATS[name]}")
    if name == "boost":
        _set_unique_value(rule.setdefault(key, {}), label, factor, f"boost of {label[:60]!r}")
    elif name in ("only", "without"):
        rule.setdefault(key, []).extend(_split_ids(value) if key == ITEM_ID else [value])
    elif name.endswith("_containing"):
        rule.setdefault(key, []).append(value)
    else:
        _set_unique_value(rule, key, value, f"{name} of {key[:60]!r}")
