"""Message types of the pipeline. Timestamps are event time in epoch milliseconds."""

from itertools import compress
from typing import Literal
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

ClickType = Literal["view", "cart", "purchase"]
# Only a `ClickType` is a session item and gets a response. An impression records that a response was displayed.
EventType = Literal["view", "cart", "purchase", "impression", "cart_remove", "refund"]
# Per-event columns store a type as its index in this tuple.
CLICK_TYPES: tuple[ClickType, ...] = ("view", "cart", "purchase")
VIEW, CART, PURCHASE = range(3)
Scalar = str | int | float | bool
AttributeValue = Scalar | list[Scalar] | None


class Click(Struct, omit_defaults=True, gc=False):
    """A valid click. It has a `visitor_id`, a `session_id`, or both."""

    item_id: str
    timestamp: int
    visitor_id: str | None = None
    session_id: str | None = None
    event_id: str | None = None
    type: EventType = "view"
    # Item attributes, which some trackers embed in the click.
    attributes: dict[str, AttributeValue] | None = None
    # The logged-in id, if any. It is also the `visitor_id` if the event has no anonymous id.
    user_id: str | None = None
    # The `id` of the response that this click is attributed to.
    recommendation_id: str | None = None
    # Price times quantity of a purchase, or the amount of a refund. Never negative.
    revenue: float | None = None
    # Of a purchase or a refund. A refund of a whole order has an empty `item_id`.
    order_id: str | None = None
    # The upper-case code of the currency of `revenue`.
    currency: str | None = None
    # Identifies the line within its order, where `item_id` does not.
    order_line: str | None = None


def replace_item_id(click: Click, item_id: str) -> Click:
    """Return `click` for `item_id`. Order lines of two aliases of one item stay distinct."""
    return replace(click, item_id=item_id, order_line=click.order_id and (click.order_line or click.item_id))


class Refund(Struct, gc=False):
    """Revenue to subtract for one order line."""

    # The buyer's device id, else visitor id, else session id.
    visitor_id: str
    timestamp: int
    item_id: str
    amount: float
    currency: str | None
    # The purchase's timestamp and attribution. None if the order is unknown; `amount` is then not capped.
    purchase_timestamp: int | None = None
    recommendation_id: str | None = None


def compute_source_hash(session_id: str | None, visitor_id: str | None) -> int:
    """Return a CRC32 of `session_id` and `visitor_id`, which is too short to identify a visitor."""
    return crc32(f"{session_id or ''}\0{visitor_id or ''}".encode())


# An entry with only this id marks the catalogue complete; deleting it clears the flag.
COMPLETE_MARKER_ID = "nextclick:complete"


class CatalogEntry(Struct, omit_defaults=True):
    item_id: str
    attributes: dict[str, AttributeValue] = {}
    # None leaves availability unchanged. A new item defaults to available.
    available: bool | None = None
    deleted: bool = False
    # If True, stored attributes that are absent from `attributes` are kept.
    partial: bool = False
    # Other ids under which events and requests name this item, such as its SKUs. None leaves them unchanged.
    aliases: list[str] | None = None


class VisitorHistory(Struct, array_like=True, frozen=True, gc=False):
    """A visitor's events from earlier sessions, in columnar form, oldest first.

    `times` stores each event's session start, so equal values identify one session.
    """

    items: tuple[str, ...] = ()
    types: bytes = b""
    times: tuple[int, ...] = ()


EMPTY_HISTORY = VisitorHistory()


class Context(Struct, kw_only=True, gc=False):
    """Model input: a session prefix in columnar form, and the visitor's history.

    `types` and `times` have the length of `items`, or are empty, which means views at `now`.
    """

    items: tuple[str, ...] = ()
    types: bytes = b""
    times: tuple[int, ...] = ()
    history: VisitorHistory = EMPTY_HISTORY
    # Item ids that the visitor purchased in this or an earlier session.
    bought: tuple[str, ...] = ()
    now: int = 0
    # A logged-in visitor's most recent anonymous id, used for experiment assignment.
    device_id: str | None = None
    # Item ids removed from the cart in this session, and not added or purchased since.
    removed: tuple[str, ...] = ()

    @property
    def cart(self) -> tuple[str, ...]:
        """The distinct item ids added to the cart or purchased in this session and not removed, oldest first."""
        # VIEW is 0, so `compress` selects the cart and purchase events.
        item_ids = dict.fromkeys(compress(self.items, self.types))
        return tuple(item_id for item_id in item_ids if item_id not in self.removed)


class SessionPrefix(Context, gc=False):
    """An open session up to and including `click`."""

    id: str
    click: Click
    session_id: str
    position: int


class Session(Struct, gc=False):
    """A closed session, used for training. `types` and `times` are defined as in `Context`."""

    session_id: str
    visitor_id: str | None
    items: list[str]
    start: int
    end: int
    types: bytes = b""
    times: tuple[int, ...] = ()
    # The visitor's history at `start`.
    history: VisitorHistory = EMPTY_HISTORY
    user_id: str | None = None
    # Prefix of the session's `SessionPrefix.id` values. Unlike `session_id`, it is unique and anonymous.
    token: str = ""
    # `compute_source_hash` of the session's clicks.
    mark: int = 0
    # The visitor's events that closed earlier but are dated after `start`, which `history` omits.
    later_history: VisitorHistory = EMPTY_HISTORY


class SessionBatch(Struct):
    """The sessionizer's output for a batch of events."""

    # One for each view, cart and purchase event that is no duplicate.
    prefixes: list[SessionPrefix] = []
    closed: list[Session] = []
    refunds: list[Refund] = []


class RecommendedItem(Struct, omit_defaults=True, gc=False):
    item_id: str
    score: float
    reason: str
    # The item attributes that the request selected.
    fields: dict[str, AttributeValue] | None = None


class Recommendation(Struct, kw_only=True, gc=False):
    schema: int = 1
    id: str
    visitor_id: str | None
    session_id: str
    position: int
    item_id: str
    timestamp: int
    model: str
    items: list[RecommendedItem]
    event_id: str | None = None
    variant: str | None = None
    placement: str | None = None
