"""The `[placements.NAME]` settings: request defaults for one recommendation slot on a page."""

from typing import Annotated

from msgspec import Meta, Struct, field

from nextclick.settings.rules import MAX_K, Rules
from nextclick_online_model.settings import Goal, Kind

MAX_FIELDS = 200
ListLength = Annotated[int, Meta(ge=1, le=MAX_K)]
Offset = Annotated[int, Meta(ge=0, le=MAX_K)]
Fields = Annotated[tuple[str, ...], Meta(max_length=MAX_FIELDS)]


class Placement(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Fields that are None inherit the global settings. `rules` are added to the global rules."""

    kind: Kind = "next"
    goal: Goal | None = None
    k: ListLength | None = None
    fields: Fields = ()
    rules: Rules = field(default_factory=Rules)
