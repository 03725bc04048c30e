"""Request and response bodies of the storefront's routes. `visitor` and `user` are signed tokens."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from nextclick.settings import MAX_K
from nextclick_streams.events import AttributeValue
from nextclick_streams.mapping.values import MAX_ID_CHARACTERS

MAX_EVENTS, MAX_ITEMS = 20, 100
_Token = Annotated[str, Meta(max_length=MAX_ID_CHARACTERS)]
_Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARACTERS)]


class VisitorToken(Struct, forbid_unknown_fields=True):
    visitor: _Token | None = None


class VerifiedVisitor(Struct):
    visitor_id: str


class PageEvent(Struct, forbid_unknown_fields=True):
    """An impression needs `recommendation_id`, and every other type `item_id`."""

    type: Literal["view", "cart", "cart_remove", "impression"]
    item_id: _Id | None = None
    recommendation_id: Annotated[str, Meta(min_length=1, max_length=300)] | None = None

    def __post_init__(self) -> None:
        required_key = "recommendation_id" if self.type == "impression" else "item_id"
        if getattr(self, required_key) is None:
            raise ValueError(f"type {self.type!r} requires {required_key}")


class PageEvents(Struct, forbid_unknown_fields=True):
    visitor: _Token
    events: Annotated[list[PageEvent], Meta(max_length=MAX_EVENTS)]
    user: _Token | None = None


class PageEventsResponse(Struct):
    """`skipped` counts the events of items that neither the catalogue nor the model has."""

    accepted: int
    skipped: int


class PageQuery(Struct, forbid_unknown_fields=True):
    placement: str
    visitor: _Token | None = None
    user: _Token | None = None
    items: Annotated[list[_Id], Meta(max_length=MAX_ITEMS)] = []
    offset: Annotated[int, Meta(ge=0, le=MAX_K)] = 0


class PageItem(Struct, gc=False):
    item_id: str
    fields: dict[str, AttributeValue]


class PageList(Struct):
    id: str | None
    items: list[PageItem]
