"""Prequential evaluation: scores each click against the response to its session's previous click."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from zlib import crc32

import msgspec

from nextclick_simulator.metrics import MISS, find_rank
from nextclick_streams.events import Recommendation, Session, SessionPrefix

# Outcomes that are not ranks.
NO_TARGET = -1
EXCLUDED = -2

MAX_PENDING_RESPONSES = 200_000
BASELINE_CLICKS = 20_000

# (item, the session's earlier items, the visitor's purchases, the earlier items' types, the items removed from
# the cart) -> is the item excluded?
ExclusionPredicate = Callable[[str, Sequence[str], Sequence[str], bytes, Sequence[str]], bool]


class PendingResponse(msgspec.Struct, array_like=True, gc=False):
    """A session's latest response, and the hit and target counts of its earlier responses."""

    item_ids: list[str]
    bestsellers: list[str]
    bought: tuple[str, ...]
    position: int
    timestamp: int
    hits: int
    targets: int
    # CRC-32 of the session id. It locates the responses to delete without storing the id.
    checksum: int = 0
    removed: tuple[str, ...] = ()


class PrequentialScorer(msgspec.Struct):
    """Scores a model against a baseline of the most clicked recent items."""

    k: int
    gap_ms: int
    # Keyed by session token, because visitors can share a session id.
    answers: dict[str, PendingResponse] = {}
    recent_items: list[str] = []
    bestsellers: list[str] = []
    clicks: int = 0
    next_recount: int = 0

    def score_clicks(
        self,
        prefixes: Sequence[SessionPrefix],
        recommendations: Sequence[Recommendation],
        is_excluded: ExclusionPredicate,
    ) -> tuple[list[int], list[int]]:
        """Return the model's and the baseline's rank for each of `prefixes`, or NO_TARGET or EXCLUDED."""
        ranks, baseline_ranks = [], []
        for prefix, recommendation in zip(prefixes, recommendations, strict=True):
            item, timestamp = prefix.click.item_id, prefix.click.timestamp
            token = prefix.id.rpartition("-")[0]
            last = self.answers.pop(token, None)
            rank = baseline_rank = NO_TARGET
            hits = targets = 0
            if last and last.position + 1 == prefix.position and timestamp - last.timestamp <= self.gap_ms:
                hits, targets = last.hits, last.targets
                rank = find_rank(item, last.item_ids)
                if rank == MISS and is_excluded(
                    item, prefix.items[:-1], last.bought, prefix.types[:-1], last.removed
                ):
                    rank = baseline_rank = EXCLUDED
                else:
                    hits += rank != MISS
                    targets += 1
                    baseline_rank = (
                        self._compute_baseline_rank(prefix, last, is_excluded)
                        if item in last.bestsellers
                        else MISS
                    )
            ranks.append(rank)
            baseline_ranks.append(baseline_rank)

            self.recent_items.append(item)
            self.clicks += 1
            if self.clicks >= self.next_recount:
                self._update_bestsellers()
            item_ids = [recommended.item_id for recommended in recommendation.items]
            self.answers[token] = PendingResponse(
                item_ids,
                self.bestsellers,
                prefix.bought,
                prefix.position,
                timestamp,
                hits,
                targets,
                crc32(prefix.session_id.encode()),
                prefix.removed,
            )
        if len(self.answers) > MAX_PENDING_RESPONSES:
            for token in list(islice(self.answers, len(self.answers) - MAX_PENDING_RESPONSES * 9 // 10)):
                del self.answers[token]
        return ranks, baseline_ranks

    def close_session(self, session: Session) -> float:
        """Remove the state of `session` and return its hit rate, or NaN if it had no target."""
        last = self.answers.get(session.token)
        if last is None or last.timestamp > session.end:  # the session id was reused after a timeout
            return float("nan")
        del self.answers[session.token]
        return last.hits / last.targets if last.targets else float("nan")

    def delete_sessions(self, session_ids: Iterable[str]) -> None:
        deleted_checksums = {crc32(session_id.encode()) for session_id in session_ids}
        self.answers = {
            token: last for token, last in self.answers.items() if last.checksum not in deleted_checksums
        }

    def _compute_baseline_rank(
        self, prefix: SessionPrefix, last: PendingResponse, is_excluded: ExclusionPredicate
    ) -> int:
        rank = find_rank(prefix.click.item_id, last.bestsellers)
        before, types = prefix.items[:-1], prefix.types[:-1]
        if rank > 1:
            # Apply the same exclusion rules for session items to the baseline.
            session_items = set(before).intersection(last.bestsellers[: rank - 1])
            rank -= sum(
                is_excluded(other, before, last.bought, types, last.removed) for other in session_items
            )
        return rank if rank <= self.k else MISS

    def _update_bestsellers(self) -> None:
        del self.recent_items[:-BASELINE_CLICKS]
        self.bestsellers = [item for item, _ in Counter(self.recent_items).most_common(2 * self.k)]
        self.next_recount = self.clicks + 1 + len(self.recent_items) // 5
