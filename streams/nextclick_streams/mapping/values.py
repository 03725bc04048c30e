"""Validates and normalises names, ids and attribute values."""

import math
import re
import unicodedata
from collections.abc import Set
from datetime import date
from decimal import Decimal
from numbers import Integral
from typing import Any
from uuid import UUID

import numpy as np

from nextclick_streams.errors import UserError
from nextclick_streams.events import AttributeValue, Scalar

MAX_ID_CHARACTERS = 1_000
MAX_ATTRIBUTES = 200
# Above this, a float cannot represent every integer.
MAX_EXACT_FLOAT = 2**53
MAX_EXACT_FLOAT32 = 2**24
_PLAIN_TYPES = {str, int, float, bool, type(None)}
_MAX_NESTING = 6
# A long number rounded to scientific notation by a spreadsheet. Distinct ids collide in this form.
ROUNDED_ID = r"^[0-9][.,][0-9]+[Ee]\+[0-9]{2}$"

DEFAULT_ATTRIBUTES = (
    "category category_id category_code category_name item_category product_category subcategory "
    "brand brand_id item_brand product_brand seller seller_id color colour price"
)
_CANONICAL_ATTRIBUTE_NAMES = {name.replace("_", ""): name for name in DEFAULT_ATTRIBUTES.split()}


class Rejected(UserError):
    """An invalid event. `cause` is one of a small fixed set of strings, suitable as a metric label."""

    def __init__(self, reason: str, cause: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.cause = cause or reason


def format_value(value: object) -> str:
    """Format `value` for an error message, truncated and with control characters escaped."""
    if isinstance(value, dict | list | tuple):
        return "an object" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def format_keys(event: dict[str, Any]) -> str:
    names = [format_value(name) for name in list(event)[:20]]
    return f"the fields {', '.join(names)}{', ...' if len(event) > 20 else ''}" if names else "no fields"


def normalize_name(name: str) -> str:
    """Return `name` in lowercase without spaces, punctuation or RecBole's `:type` suffix, for comparison."""
    # Composed and decomposed accents, and full-width letters, compare equal.
    name = name if name.isascii() else unicodedata.normalize("NFKC", name)
    return "".join(filter(str.isalnum, _strip_type_suffix(name).lower()))


def normalize_attribute_name(column: str) -> str:
    """Return the lowercase attribute name of `column`: `categoryId` and `Category ID` both map to `category_id`."""
    return _CANONICAL_ATTRIBUTE_NAMES.get(normalize_name(column)) or "_".join(
        _strip_type_suffix(column).lower().split()
    )


def _strip_type_suffix(name: str) -> str:
    stem, _, kind = name.rpartition(":")
    return stem if stem and kind.lower() in ("token", "token_seq", "float", "float_seq") else name


def convert_numpy_values(value: Any, depth: int = _MAX_NESTING) -> Any:
    """Return `value` with NumPy scalars and arrays replaced by their Python equivalents."""
    if isinstance(value, np.floating) and value.itemsize < 8:
        # The shortest text gives 19.99, not 19.989999771. A rounded id stays detectable as ROUNDED_ID.
        return f"{value:.7E}" if MAX_EXACT_FLOAT32 <= abs(float(value)) < math.inf else float(str(value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return convert_numpy_values(list(value) if value.ndim else value[()], depth)
    if depth and isinstance(value, dict) and not _PLAIN_TYPES.issuperset(map(type, value.values())):
        return {key: convert_numpy_values(inner, depth - 1) for key, inner in value.items()}
    if depth and isinstance(value, list) and not _PLAIN_TYPES.issuperset(map(type, value)):
        return [convert_numpy_values(inner, depth - 1) for inner in value]
    return value


def is_missing(value: Any, missing: Set[str]) -> bool:
    if isinstance(value, str):
        return value in missing
    if type(value) is float or (type(value) is int and value.bit_length() < 64):
        return value != value or str(value).removesuffix(".0") in missing
    return value is None


def convert_id(value: Any, field: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ID_CHARACTERS:
            raise Rejected(f"{field} is longer than {MAX_ID_CHARACTERS:,} characters", f"bad {field}")
        if "+" in value and re.match(ROUNDED_ID, value):
            raise Rejected(
                f"{field} {value!r} was rounded by a spreadsheet or a 32-bit float; export ids as text",
                f"bad {field}",
            )
        return _validate_unicode(value, field)
    if isinstance(value, (int, Integral)) and not isinstance(value, bool) and int(value).bit_length() <= 256:
        return str(value)
    if isinstance(value, UUID):
        return str(value)
    # Data frames cast an integer column to float if it has a missing value.
    if isinstance(value, float) and value.is_integer() and abs(value) < MAX_EXACT_FLOAT:
        return str(int(value))
    if isinstance(value, Decimal) and value.is_finite() and value == value.to_integral_value():
        return f"{value.to_integral_value():f}"
    raise Rejected(
        f"{field} is {format_value(value)}; write ids as text or as exact whole numbers", f"bad {field}"
    )


def _validate_unicode(text: str, field: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Rejected(f"{field} {format_value(text)} is not valid Unicode", f"bad {field}") from None
    return text


def normalize_keyword(value: Any) -> str:
    """Return `value` as lowercase text, so that its string, number and boolean forms compare equal."""
    return str(_convert_scalar(value, frozenset())).strip().lower().removesuffix(".0")


def convert_attributes(values: Any, missing: Set[str]) -> dict[str, AttributeValue]:
    """Return the scalars and scalar lists in `values`. A nested object is flattened one level, to `name.field`."""
    if not isinstance(values, dict):
        raise Rejected(
            f"attributes is {format_value(values)}; write an object of names and values", "bad attributes"
        )
    attributes: dict[str, AttributeValue] = {}
    for name, value in values.items():
        if type(value) is str and type(name) is str and value.isascii() and name.isascii():
            if value not in missing:
                attributes[name] = value
            continue
        if (
            type(value) in (int, float)
            and type(name) is str
            and name.isascii()
            and abs(value) < MAX_EXACT_FLOAT
        ):
            if str(value).removesuffix(".0") not in missing:
                attributes[name] = value
            continue
        if value is None:
            continue
        fields = {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else None
        for key, inner in (fields or {str(name): value}).items():
            if (converted := convert_attribute(inner, missing)) is not None:
                attributes[_validate_unicode(key, "attributes")] = converted
    if len(attributes) > MAX_ATTRIBUTES:
        raise Rejected(f"an item has more than {MAX_ATTRIBUTES} attributes; send fewer", "bad attributes")
    return attributes


def convert_attribute(value: Any, missing: Set[str]) -> AttributeValue:
    if not isinstance(value, list | tuple):
        return _convert_scalar(value, missing)
    # Categories may be paths, [["Home", "Tools"]], or objects, [{"id": 7, "name": "Tools"}].
    flat = (inner for element in value for inner in (element if isinstance(element, list) else [element]))
    named = (element.get("name") if isinstance(element, dict) else element for element in flat)
    return [scalar for element in named if (scalar := _convert_scalar(element, missing)) is not None] or None


def _convert_scalar(value: Any, missing: Set[str]) -> Scalar | None:
    if is_missing(value, missing):
        return None
    if isinstance(value, str):
        # Rules are typed with plain spaces and composed accents.
        return unicodedata.normalize("NFC", _validate_unicode(value, "attributes")).replace("\xa0", " ")
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        # Storage formats support 64-bit integers. A larger value is an id, and is stored as a string.
        return int(value) if int(value).bit_length() < 64 else convert_id(value, "attributes")
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return str(value) if isinstance(value, date | UUID) else None
