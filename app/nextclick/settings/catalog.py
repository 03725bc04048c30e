"""The `[catalog]` settings: which attributes are mined, and which are numeric."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_MINED_ATTRIBUTES = 8


class CatalogSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    # The attributes to mine and model. None selects them automatically. Rules can use any attribute.
    attributes: Annotated[tuple[str, ...], Meta(max_length=MAX_MINED_ATTRIBUTES)] | None = None
    # These two override the detection of numeric attributes, which are bucketed.
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    # Maximum number of items known only from clicks.
    max_described_items: Annotated[int, Meta(ge=0)] = 2_000_000
    # Maximum number of tombstones. The oldest is evicted first.
    max_deleted_items: Annotated[int, Meta(ge=1)] = 1_000_000
