"""One recommendation list in columnar form."""

from itertools import compress

from msgspec import Struct

from nextclick_streams.events import RecommendedItem

# Up to this many excluded items are deleted one by one, which is faster than rebuilding the columns.
_MAX_DELETIONS = 4


class ItemList(Struct, gc=False):
    """Parallel columns, best item first."""

    item_ids: list[str] = []
    scores: list[float] = []
    reasons: list[str] = []

    @classmethod
    def from_ids(cls, item_ids: list[str], reason: str) -> ItemList:
        return cls(item_ids, [0.0] * len(item_ids), [reason] * len(item_ids))

    def __len__(self) -> int:
        return len(self.item_ids)

    def __add__(self, other: ItemList) -> ItemList:
        return ItemList(
            self.item_ids + other.item_ids, self.scores + other.scores, self.reasons + other.reasons
        )

    def __getitem__(self, positions: slice) -> ItemList:
        return ItemList(self.item_ids[positions], self.scores[positions], self.reasons[positions])

    def select_positions(self, positions: list[int], scores: list[float]) -> ItemList:
        item_ids, reasons = self.item_ids, self.reasons
        return ItemList([item_ids[n] for n in positions], scores, [reasons[n] for n in positions])

    def insert_item(self, position: int, item_id: str, score: float, reason: str) -> None:
        self.item_ids.insert(position, item_id)
        self.scores.insert(position, score)
        self.reasons.insert(position, reason)

    def remove_items(self, excluded_ids: set[str | None], limit: int) -> None:
        """Remove `excluded_ids`, and then all but the first `limit` items."""
        item_ids, scores, reasons = self.item_ids, self.scores, self.reasons
        found = excluded_ids.intersection(item_ids)
        if len(found) > _MAX_DELETIONS or None in found:
            keep = [item_id not in excluded_ids for item_id in item_ids]
            item_ids[:], scores[:], reasons[:] = (
                compress(item_ids, keep),
                compress(scores, keep),
                compress(reasons, keep),
            )
        else:
            for item_id in found:
                position = item_ids.index(item_id or "")
                del item_ids[position], scores[position], reasons[position]
        del item_ids[limit:], scores[limit:], reasons[limit:]

    def to_items(self) -> list[RecommendedItem]:
        return list(map(RecommendedItem, self.item_ids, self.scores, self.reasons))
