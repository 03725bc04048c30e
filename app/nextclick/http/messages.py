"""Response bodies of the HTTP API."""

from msgspec import Struct

from nextclick_streams.events import AttributeValue, Recommendation


class ClicksResponse(Struct, omit_defaults=True):
    """`skipped` counts duplicates and filtered events, and `rejected` the invalid lines of otherwise valid events."""

    accepted: int
    skipped: int
    recommendations: list[Recommendation]
    rejected: int = 0
    reject_reasons: list[str] = []


class CatalogResponse(Struct, omit_defaults=True):
    """`removed` counts the items missing from a full feed, which become unavailable."""

    accepted: int
    removed: int | None = None


class CatalogItem(Struct, omit_defaults=True):
    item_id: str
    attributes: dict[str, AttributeValue]
    available: bool
    aliases: list[str] | None = None


class VisitorDeletionResponse(Struct):
    sessions: int
