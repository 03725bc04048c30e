"""Reports the detected input format and the outcome of each row."""

from collections.abc import Collection

from msgspec import Struct

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.values import Rejected

MAX_EXAMPLES = 3


class RejectExample(Struct):
    place: str
    reason: str


class RejectGroup(Struct):
    count: int = 0
    examples: list[RejectExample] = []


class ReadReport(Struct):
    """Row counts and detected format. Every non-blank row is accepted, skipped by the event filter, or rejected."""

    rows: int = 0
    # Number of clicks or catalogue entries. One row can contain several.
    accepted: int = 0
    skipped: int = 0
    rejects: dict[str, RejectGroup] = {}
    formats: list[str] = []
    # Field -> its source column or path.
    fields: dict[str, str] = {}
    unused_columns: list[str] = []
    time_spelling: str | None = None
    notes: list[str] = []

    @property
    def rejected(self) -> int:
        return sum(rejects.count for rejects in self.rejects.values())

    def add_reject(self, location: str, error: Rejected) -> None:
        rejects = self.rejects.get(error.cause) or self.rejects.setdefault(error.cause, RejectGroup())
        rejects.count += 1
        if len(rejects.examples) < MAX_EXAMPLES:
            rejects.examples.append(RejectExample(location, error.reason))

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def record_shared_visitors(self, ids: Collection[str]) -> None:
        if ids:
            formatted_ids = ", ".join(map(repr, sorted(ids)))
            self.add_note(f"Visitor ids that strangers share count as no visitor: {formatted_ids}.")

    def get_warnings(self) -> list[str]:
        """Return the notes, skip count and reject summaries that are always displayed."""
        lines = list(self.notes)
        if self.skipped:
            lines.append(
                f"Skipped {self.skipped:,} of {self.rows:,} rows: other kinds of event, or cancellations."
            )
        for cause, rejects in self.rejects.items():
            first = rejects.examples[0]
            lines.append(f"Rejected {rejects.count:,} ({cause}), such as {first.place}: {first.reason}.")
        return lines

    def require_accepted_rows(self, name: str, description: str) -> None:
        if self.accepted:
            return
        if self.rejects:
            first = max(self.rejects.values(), key=lambda rejects: rejects.count).examples[0]
            raise UserError(f"{first.place}: {first.reason}. None of the {self.rows:,} rows is usable.")
        if self.skipped:
            raise UserError(
                f"{name}: all {self.rows:,} rows were skipped as other kinds of event. "
                "Check --format, input.type, input.types and input.where."
            )
        raise UserError(f"{name}: there are no {description} in it. Check that the export finished.")


def format_id_mismatch(clicked_id: str, catalog_id: str) -> str:
    return (
        f"Most clicked items are not in the catalogue. Are the ids alike? A click has {clicked_id!r}, "
        f"the catalogue has {catalog_id!r}. See input.item_id and input.catalog_item_id."
    )
