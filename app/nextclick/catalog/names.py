"""Heuristics on attribute names, for values that are ambiguous: 1299 can be a price or an id."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

Role = Literal["title", "brand", "category", "price", "image"]

# The standard attribute that the variants of one product share.
GROUP_ID = "group_id"

# In display order.
_GROUP_WORDS = ("category", "brand", "seller", "vendor", "manufacturer", "subcategory", "color", "colour")
_SINGULAR = {"categories": "category", "brands": "brand", "images": "image", "genres": "genre"}
_CODE_WORDS = {"id", "code", "no", "nr", "number", "key"}
_LABEL_WORDS = {"name", "label", "title", "description", "desc"}
_NON_NUMERIC_WORDS = {"id", "code", "size", "version", "type", "currency", "unit", "range", "band", "tier"}
_NUMERIC_WORDS = {
    "price",
    "cost",
    "msrp",
    "amount",
    "discount",
    "weight",
    "length",
    "width",
    "height",
    "volume",
}
_NUMERIC_WORDS |= {"rating", "stock", "quantity", "inventory", "count", "duration"}
_UNIQUE_TEXT_WORDS = {
    "title",
    "description",
    "url",
    "link",
    "image",
    "slug",
    "handle",
    "sku",
    "gtin",
    "ean",
    "upc",
}
_UNIQUE_TEXT_WORDS |= {"isbn", "barcode", "created", "updated", "modified", "timestamp"}
# Names that contain all words of any of these sets hold data that says nothing about an item to a visitor.
_INTERNAL_WORDS = (
    *({word} for word in ("cost", "costs", "cogs", "margin", "profit", "wholesale")),
    *({word, "price"} for word in ("purchase", "supplier", "buying")),
    *({word, "position"} for word in ("image", "img", "media")),
)
# Generic prefixes that say nothing about the attribute's type.
_STOP_WORDS = {"item", "product", "prod", "article", "variant", "display", "g"}
# The keywords of each role, in order of priority.
_ROLES: dict[Role, tuple[str, ...]] = {
    "title": ("title", "name"),
    "brand": ("brand", "manufacturer", "vendor"),
    "category": ("category", "genre", "type", "department"),
    "price": ("price",),
    "image": ("image", "thumbnail", "img", "picture"),
}


class NameHints:
    def __init__(self, name: str) -> None:
        spaced = re.sub("(?<=[a-z])(?=[A-Z])|(?<=category)", " ", name).lower()
        words = {_SINGULAR.get(word, word) for word in re.findall(r"[^\W\d_]+", spaced)}
        self.words = words - _STOP_WORDS
        self.order = next(
            (order for order, group in enumerate(_GROUP_WORDS) if group in words), len(_GROUP_WORDS)
        )
        self.is_group = self.order < len(_GROUP_WORDS)
        self.is_category = "category" in words or words == {"product", "type"}
        self.is_internal = any(internal_words <= words for internal_words in _INTERNAL_WORDS)
        self.is_unique_text = not self.is_group and (
            bool(words & _UNIQUE_TEXT_WORDS) or self.words == {"name"}
        )
        self.is_numeric = bool(words & _NUMERIC_WORDS)
        non_numeric_words = words & _NON_NUMERIC_WORDS - ({"unit"} if "price" in words else set())
        self.is_non_numeric = (
            self.is_group or self.is_unique_text or "name" in words or bool(non_numeric_words)
        )
        self.is_code = bool(words & _CODE_WORDS)
        # The words common to `colour_code` and `colour_name`.
        self.stem = self.words - _CODE_WORDS - _LABEL_WORDS


get_name_hints = lru_cache(1024)(NameHints)


def find_name_by_role(role: Role, attributes: Iterable[str]) -> str | None:
    """Return the least qualified name with `role`: `price` before `sale_price`, and a label before a code."""
    names = [name for name in attributes if not get_name_hints(name).is_internal]
    if (standard_name := "image_url" if role == "image" else role) in names:
        return standard_name
    for word in _ROLES[role]:
        matches = [name for name in names if word in get_name_hints(name).words]
        if role == "title":
            matches = [name for name in matches if get_name_hints(name).words == {word}]
        if matches:
            return min(matches, key=_get_specificity_key)
    return None


def _get_specificity_key(name: str) -> tuple[bool, int, bool]:
    hints = get_name_hints(name)
    return "id" in hints.words, len(hints.stem - {"regular", "url", "link", "src"}), hints.is_code
