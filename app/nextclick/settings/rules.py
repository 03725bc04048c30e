"""Business rules that filter and rerank recommendations. Unavailable items are always excluded."""

import math
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from nextclick_streams.errors import UserError
from nextclick_streams.events import Scalar

MAX_K = 1000
Exclude = Literal["none", "current", "seen"]
_RULE_SIZE_LIMIT = Meta(max_length=50)
# A float or an ISO date string. msgspec has no union that also accepts TOML and Python date objects.
_Bound = Annotated[Any, Meta(extra_json_schema={"type": ["number", "string"]})]
_DAY_SECONDS = 86_400
_Substring = Annotated[str, Meta(min_length=1, max_length=200)]
_Substrings = Annotated[
    dict[str, _Substring | Annotated[list[_Substring], _RULE_SIZE_LIMIT]], _RULE_SIZE_LIMIT
]
_AttributeNames = Annotated[tuple[str, ...], _RULE_SIZE_LIMIT]
BoostFactor = Annotated[float, Meta(gt=0, le=1e6)]
Position = Annotated[int, Meta(ge=1, le=MAX_K)]
# Attribute -> value -> score multiplier.
Boost = Annotated[dict[str, dict[str, BoostFactor]], _RULE_SIZE_LIMIT]
# Item id -> 1-based position.
Pin = Annotated[dict[str, Position], _RULE_SIZE_LIMIT]


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    """A request's rules are added to the configured rules; its `exclude`, `explore` and `diversity` override them."""

    # None inherits: the settings' value in a request, and "current" in the settings.
    exclude: Exclude | None = None
    exclude_bought: bool = False
    blocked: tuple[str | int, ...] = ()
    only: Annotated[dict[str, Scalar | list[Scalar]], _RULE_SIZE_LIMIT] = {}
    without: Annotated[dict[str, Scalar | list[Scalar]], _RULE_SIZE_LIMIT] = {}
    at_least: Annotated[dict[str, _Bound], _RULE_SIZE_LIMIT] = {}
    at_most: Annotated[dict[str, _Bound], _RULE_SIZE_LIMIT] = {}
    max_per: Annotated[dict[str, Annotated[int, Meta(ge=1)]], _RULE_SIZE_LIMIT] = {}
    boost: Boost = {}
    pin: Pin = {}
    # The fraction of lists whose last position goes to an item without clicks. None inherits.
    explore: Annotated[float, Meta(ge=0, le=1)] | None = None
    # The weight of dissimilarity to the items ranked above. None inherits, and the default is 0.
    diversity: Annotated[float, Meta(ge=0, le=1)] | None = None
    # The source is the request's items, or else the viewed item or the cart.
    same_as_source: _AttributeNames = ()
    different_from_source: _AttributeNames = ()
    # Attribute -> substrings, matched in any letter case.
    only_containing: _Substrings = {}
    without_containing: _Substrings = {}

    def __post_init__(self) -> None:
        for rule in ("at_least", "at_most"):
            if bounds := getattr(self, rule):
                force_setattr(
                    self, rule, {name: _normalize_bound(rule, name, value) for name, value in bounds.items()}
                )
        if len(set(self.pin.values())) < len(self.pin):
            raise UserError("pin puts two items at one position; give each its own")

    @property
    def has_filters(self) -> bool:
        """Whether any rule excludes items by their attributes, independently of the session."""
        by_value = self.only or self.without or self.only_containing or self.without_containing
        return bool(by_value or self.at_least or self.at_most)

    @property
    def attributes(self) -> set[str]:
        filters = self.only, self.without, self.only_containing, self.without_containing, self.at_least
        others = self.at_most, self.max_per, self.boost, self.same_as_source, self.different_from_source
        return set[str]().union(*filters, *others)


def parse_date_bound(text: str, upper: bool) -> float:
    """Convert ISO `text` to epoch seconds, defaulting to UTC. An `upper` bound without a time is its day's end."""
    parsed = datetime.fromisoformat(text)
    seconds = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    return seconds + (_DAY_SECONDS - 1e-4 if upper and len(text) == len("2024-01-31") else 0)


def _normalize_bound(rule: str, attribute: str, value: Any) -> float | str:
    text = value.isoformat() if isinstance(value, date) else str(value)
    try:
        if not math.isnan(number := float(text)):
            return number
    except ValueError:
        pass
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"{rule} of {attribute!r} is {text[:60]!r}; write a number like 19.99 or a date like 2024-01-31"
        ) from None
    return parsed.isoformat() if ":" in text else parsed.date().isoformat()
