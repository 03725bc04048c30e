"""The `[campaigns.NAME]` settings: rules that apply only during a period."""

import math
from collections.abc import Collection, Iterable
from datetime import date, datetime
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr

from nextclick.settings.rules import Rules, parse_date_bound
from nextclick.settings.validation import suggest_name
from nextclick_streams.errors import UserError

# An ISO date or datetime. msgspec has no union that also accepts TOML and Python date objects.
_Date = Annotated[Any, Meta(extra_json_schema={"type": ["string", "null"]})]
PlacementNames = Annotated[tuple[str, ...], Meta(max_length=100)]


class Campaign(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """`rules` apply from `start` to `end`, in UTC unless they name a zone. A day includes all of its hours."""

    start: _Date = None
    end: _Date = None
    # Empty selects every list, also those without a placement.
    placements: PlacementNames = ()
    rules: Rules = field(default_factory=Rules)

    def __post_init__(self) -> None:
        for key in ("start", "end"):
            if (value := getattr(self, key)) is not None:
                force_setattr(self, key, _normalize_date(key, value))
        start_ms, end_ms = self.period_ms
        if end_ms <= start_ms:
            raise UserError(f"end ({self.end}) is not after start ({self.start})")

    @property
    def period_ms(self) -> tuple[float, float]:
        """The half-open interval in epoch milliseconds. An omitted bound is infinite."""
        return (
            -math.inf if self.start is None else round(1000 * parse_date_bound(self.start, False)),
            math.inf if self.end is None else round(1000 * parse_date_bound(self.end, True)),
        )


def validate_placement_names(names: Iterable[str], placements: Collection[str], location: str) -> None:
    for name in names:
        if name not in placements:
            hint = suggest_name(name[:60], placements)
            raise UserError(f"{location}: {name[:60]!r} has no [placements.NAME] in the settings; {hint}")


def _normalize_date(key: str, value: Any) -> str:
    text = value.isoformat() if isinstance(value, date) else str(value)
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"{key} is {text[:60]!r}; write a date like 2024-12-01 or 2024-12-01T08:00:00+01:00"
        ) from None
    return parsed.isoformat() if len(text) > len("2024-12-01") else parsed.date().isoformat()
