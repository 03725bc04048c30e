"""The recommendation request shared by the HTTP and Python APIs."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from nextclick.settings.placements import Fields, ListLength, Offset
from nextclick.settings.rules import Boost, Pin, Rules
from nextclick_online_model.settings import Goal, Kind
from nextclick_streams.events import RecommendedItem
from nextclick_streams.mapping.values import MAX_ID_CHARACTERS

MAX_ITEMS = 10_000
_Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARACTERS)] | int


class RecommendationRequest(Struct, forbid_unknown_fields=True):
    """`items`, oldest first, are appended to the visitor's open session if there is one."""

    items: Annotated[list[_Id], Meta(max_length=MAX_ITEMS)] = []
    visitor_id: _Id | None = None
    k: ListLength | None = None
    rules: Rules | None = None
    # None inherits the placement's value or the default.
    kind: Kind | None = None
    goal: Goal | None = None
    candidates: Annotated[list[_Id], Meta(max_length=MAX_ITEMS)] | None = None
    fields: Fields | None = None
    placement: str | None = None
    # Shorthand for `rules.boost` and `rules.pin`; `__post_init__` moves them there.
    boost: Boost | None = None
    pin: Pin | None = None
    # The number of leading items to skip.
    offset: Offset = 0

    def __post_init__(self) -> None:
        if self.boost or self.pin:
            rules = asdict(self.rules or Rules())
            rules |= {"boost": rules["boost"] | (self.boost or {}), "pin": rules["pin"] | (self.pin or {})}
            self.rules, self.boost, self.pin = Rules(**rules), None, None


class RecommendationResponse(Struct, omit_defaults=True, gc=False):
    model: str
    items: list[RecommendedItem]
    id: str | None = None
    variant: str | None = None
