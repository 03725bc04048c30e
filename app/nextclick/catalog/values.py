"""Converts attribute values to text, numeric buckets and datetimes."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

from nextclick_streams.events import Scalar
from nextclick_streams.mapping.amounts import DecimalMark, parse_amount

MAX_VALUE_CHARACTERS = 1_000
# Rules can refer to the item id as a pseudo-attribute.
ITEM_ID = "item_id"

# Fixed edges, so that an item's bucket is independent of other items.
_BUCKET_EDGES = [Decimal(step) for step in ("1", "1.5", "2", "3", "4", "5", "7", "10")]
# An amount that is the same under either decimal mark, and needs no parser.
PLAIN_AMOUNT = re.compile(r"[0-9]{1,15}(?:\.([0-9]{1,2}))?")
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def to_text(value: Scalar) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str):
        return str(value)[:MAX_VALUE_CHARACTERS]
    # macOS and Windows use different Unicode normal forms.
    return unicodedata.normalize("NFC", value[:MAX_VALUE_CHARACTERS])


def to_texts(values: Scalar | Sequence[Scalar]) -> list[str]:
    return [to_text(values)] if isinstance(values, Scalar) else list(map(to_text, values))


@lru_cache(2**16)
def compute_bucket(text: str, decimal_mark: DecimalMark = ".") -> str | None:
    amount = parse_amount(text, decimal_mark)
    if not amount:
        return None if amount is None else "0"
    power = amount.adjusted()
    step = min(bisect_right(_BUCKET_EDGES, abs(amount).scaleb(-power)), len(_BUCKET_EDGES) - 1)
    low, high = (f"{edge.scaleb(power).normalize():f}" for edge in _BUCKET_EDGES[step - 1 : step + 1])
    return f"{low} to {high}" if amount > 0 else f"-{high} to -{low}"


def parse_datetime(text: str) -> datetime | None:
    """Parse an ISO date or datetime, defaulting to UTC. Return None if `text` is neither."""
    if not _ISO_DAY.match(text):
        return None
    try:
        parsed = datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        return None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
