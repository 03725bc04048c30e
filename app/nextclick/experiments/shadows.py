"""Scores shadow variants: computes their lists without serving them, and compares each with the next click."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nextclick.experiments.assignment import VariantAssigner
from nextclick.experiments.records import ShadowScore
from nextclick.settings.variants import Variant
from nextclick_streams.events import Recommendation, SessionPrefix

MAX_PENDING_RESPONSES = 200_000


class _PendingShadowResponse(NamedTuple):
    timestamp: int
    shown: list[str]
    shadow_lists: dict[str, list[str]]


class ShadowScorer:
    def __init__(self, variants: Mapping[str, Variant], assigner: VariantAssigner, gap_ms: int) -> None:
        self._variants, self._assigner, self._gap_ms = variants, assigner, gap_ms
        # The shadows whose model does not serve yet.
        self.paused_names: set[str] = set()
        # Keyed by the session prefix's id, oldest first.
        self._pending: OrderedDict[str, _PendingShadowResponse] = OrderedDict()

    def score_batch(
        self,
        prefixes: Sequence[SessionPrefix],
        visitors: Sequence[int],
        shown: Sequence[Recommendation],
        recommend: Callable[[Sequence[SessionPrefix], Variant | None], list[Recommendation]],
        scores: dict[str, ShadowScore],
    ) -> None:
        rows_by_name = defaultdict(list)
        for row, visitor in enumerate(visitors):
            for name in self._assigner.assign_shadows(visitor):
                if name not in self.paused_names:
                    rows_by_name[name].append(row)
        shadow_lists: dict[int, dict[str, list[str]]] = defaultdict(dict)
        for name, rows in rows_by_name.items():
            responses = recommend([prefixes[row] for row in rows], self._variants[name])
            for row, recommendation in zip(rows, responses, strict=True):
                shadow_lists[row][name] = _get_item_ids(recommendation)
        for row in sorted(shadow_lists):
            prefix = prefixes[row]
            self._expire_pending(prefix.click.timestamp)
            self._score_click(prefix, scores)
            self._pending[prefix.id] = _PendingShadowResponse(
                prefix.click.timestamp, _get_item_ids(shown[row]), shadow_lists[row]
            )

    def _score_click(self, prefix: SessionPrefix, scores: dict[str, ShadowScore]) -> None:
        item = prefix.click.item_id
        last = self._pending.pop(f"{prefix.id.rpartition('-')[0]}-{prefix.position - 1}", None)
        # Lists exclude the current item by default, so a repeated click on it is not a target.
        if last and item not in prefix.items[-2:-1]:
            for name, item_ids in last.shadow_lists.items():
                scores.setdefault(name, ShadowScore()).add_score(
                    ShadowScore(1, item in item_ids, item in last.shown)
                )

    def _expire_pending(self, now: int) -> None:
        responses = self._pending
        while responses and (
            len(responses) >= MAX_PENDING_RESPONSES
            or now - next(iter(responses.values())).timestamp > self._gap_ms
        ):
            responses.popitem(last=False)


def _get_item_ids(recommendation: Recommendation) -> list[str]:
    return [item.item_id for item in recommendation.items]
