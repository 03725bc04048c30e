"""Rule changes that a merchandiser makes at run time, and their log."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from nextclick.catalog.values import ITEM_ID
from nextclick.settings.campaigns import Campaign, PlacementNames
from nextclick.settings.rules import BoostFactor, Position, Rules
from nextclick_streams.errors import UserError
from nextclick_streams.formats import decode_versioned
from nextclick_streams.mapping.values import MAX_ID_CHARACTERS

FORMAT = 1
MAX_ACTIVE_CHANGES = 2_000
# Beyond this length, the log drops its oldest undone changes together with their undo records.
MAX_LOGGED_CHANGES = 20_000

Action = Literal["block", "pin", "boost", "campaign", "undo"]
_Text = Annotated[str, Meta(min_length=1, max_length=200)]
# The required and the optional fields of each action.
_ACTION_FIELDS: dict[Action, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "block": (("item_id",), ("placements",)),
    "pin": (("item_id", "position"), ("placements",)),
    "boost": (("item_id", "factor"), ("placements",)),
    "campaign": (("name", "campaign"), ()),
    "undo": (("target_id",), ()),
}


class RuleChange(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One merchandiser action. `RuleLog.prepare_change` assigns `id` and `timestamp` (epoch milliseconds)."""

    action: Action
    item_id: Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARACTERS)] | None = None
    position: Position | None = None
    factor: BoostFactor | None = None
    # Empty selects every list.
    placements: PlacementNames = ()
    name: _Text | None = None
    campaign: Campaign | None = None
    # The `id` of the change to undo.
    target_id: _Text | None = None
    author: _Text | None = None
    note: _Text | None = None
    id: str = ""
    timestamp: int = 0

    def __post_init__(self) -> None:
        required, optional = _ACTION_FIELDS[self.action]
        for key in ("item_id", "position", "factor", "placements", "name", "campaign", "target_id"):
            if key in required and not getattr(self, key):
                raise UserError(f"action {self.action!r} requires {key}")
            if getattr(self, key) and key not in required + optional:
                raise UserError(
                    f"action {self.action!r} takes no {key}, only {', '.join(required + optional)}"
                )

    def to_campaign(self) -> Campaign:
        """Return the effect of this change. A block, a pin or a boost is a campaign without a period."""
        item_id, rules = self.item_id or "", Rules()
        if self.action == "block":
            rules = Rules(blocked=(item_id,))
        elif self.position:
            rules = Rules(pin={item_id: self.position})
        elif self.factor:
            rules = Rules(boost={ITEM_ID: {item_id: self.factor}})
        return self.campaign or Campaign(placements=self.placements, rules=rules)


class _StoredLog(Struct):
    format: int
    changes: list[RuleChange]


class RuleLog:
    """The set of all changes. Applying is idempotent and commutative, so any delivery order gives one state."""

    def __init__(self, changes: Iterable[RuleChange] = ()) -> None:
        self.revision = 0
        # Oldest first. Both lists are replaced on a change, so readers need no lock.
        self.changes: list[RuleChange] = []
        # The changes in force or scheduled: all but the undone ones and the undo records.
        self.active_changes: list[RuleChange] = []
        self.apply_changes(changes)

    def prepare_change(self, change: RuleChange, now_ms: int) -> RuleChange:
        """Validate `change` against the log, and return it with an `id` and a `timestamp`. Does not apply it."""
        if change.action == "undo":
            if change.target_id not in {active.id for active in self.active_changes}:
                raise UserError(f"target_id: no active change has the id {change.target_id!r}")
        elif len(self.active_changes) >= MAX_ACTIVE_CHANGES:
            raise UserError(
                f"{MAX_ACTIVE_CHANGES:,} rule changes are active, which is the limit. Undo some, "
                "or move them to the config file."
            )
        # A later change takes precedence, also if another worker's clock is ahead.
        timestamp = max(now_ms, self.changes[-1].timestamp + 1 if self.changes else 0)
        return msgspec.structs.replace(change, id=secrets.token_hex(8), timestamp=timestamp)

    def apply_changes(self, changes: Iterable[RuleChange]) -> None:
        by_id = {change.id: change for change in (*self.changes, *changes)}
        if len(by_id) == len(self.changes):
            return
        log = sorted(by_id.values(), key=lambda change: (change.timestamp, change.id))
        undo_records = [change for change in log if change.action == "undo"]
        undone_ids = {change.target_id for change in undo_records}
        expired = undo_records[: max(0, len(log) - MAX_LOGGED_CHANGES + 1) // 2]
        expired_ids = {change_id for change in expired for change_id in (change.id, change.target_id)}
        self.changes = [change for change in log if change.id not in expired_ids]
        self.active_changes = [
            change for change in log if change.action != "undo" and change.id not in undone_ids
        ]
        self.revision += 1

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(_StoredLog(FORMAT, self.changes))

    def load_bytes(self, data: bytes) -> None:
        """Apply the changes in `data`, the result of `to_bytes`."""
        try:
            self.apply_changes(decode_versioned(data, _StoredLog, FORMAT, "The stored rule log").changes)
        except msgspec.DecodeError as error:
            raise UserError(f"The stored rule log is corrupt ({error}). Restore it from a backup.") from None
