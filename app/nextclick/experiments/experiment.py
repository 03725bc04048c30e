"""The serving side of an experiment: routes visitors to variants and records their events."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec

from nextclick.experiments.assignment import VariantAssigner, compute_experiment_id, hash_id
from nextclick.experiments.records import (
    CLICK_PLACEMENT,
    MAX_PLACEMENT_ITEMS,
    REQUEST_PLACEMENT,
    AttributionSource,
    ClickRecord,
    ExperimentRecords,
    ImpressionRecord,
    PlacementRecord,
    RefundRecord,
    parse_response_id,
)
from nextclick.experiments.shadows import ShadowScorer
from nextclick.settings import Settings
from nextclick.settings.variants import Variant
from nextclick_streams.events import Click, Recommendation, RecommendedItem, Refund, SessionPrefix

RecommendFunction = Callable[[Sequence[SessionPrefix], Variant | None], list[Recommendation]]

_get_item_id = attrgetter("item_id")


class Experiment:
    """Holds no state that must survive a restart. Not thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._variants = settings.variants
        self._assigner = VariantAssigner(settings.variants)
        self._placements = set(settings.placements)
        self._click_placement = settings.placement or CLICK_PLACEMENT
        shadows = {name: variant for name, variant in settings.variants.items() if variant.shadow}
        self._shadow_scorer = ShadowScorer(shadows, self._assigner, settings.gap_ms) if shadows else None
        self._id = compute_experiment_id(settings.variants)
        self._awaited_models: list[str] = []
        self._records = ExperimentRecords()
        self._response_counts = Counter[str]()
        self._item_counts = defaultdict[str, Counter[str]](Counter)

    def sync_models(self, serves_model: Callable[[str], bool]) -> None:
        """Record visitors only if every served variant's model answers, so that all variants start together."""
        absent = {
            name: variant.model
            for name, variant in self._variants.items()
            if variant.model and not serves_model(variant.model)
        }
        self._awaited_models = sorted({absent[name] for name in absent if not self._variants[name].shadow})
        if self._shadow_scorer:
            self._shadow_scorer.paused_names = set(absent)

    def get_variant(self, visitor_id: str | None) -> str | None:
        if visitor_id is None or not self._variants:
            return None
        return self._assigner.assign_variant(hash_id(visitor_id))

    def recommend_for_clicks(
        self, prefixes: Sequence[SessionPrefix], recommend: RecommendFunction
    ) -> list[Recommendation]:
        """Record `prefixes`, and call `recommend` for each with its visitor's variant."""
        self.record_clicks(prefixes)
        recommendations = (
            self._recommend_by_variant(prefixes, recommend) if self._variants else recommend(prefixes, None)
        )
        self._count_lists(self._click_placement, [recommendation.items for recommendation in recommendations])
        return recommendations

    def _recommend_by_variant(
        self, prefixes: Sequence[SessionPrefix], recommend: RecommendFunction
    ) -> list[Recommendation]:
        visitors = [hash_id(_get_visitor_id(prefix)) for prefix in prefixes]
        names = [self._assigner.assign_variant(visitor) for visitor in visitors]
        recommendations = self.dispatch_by_variant(names, prefixes, recommend)
        for recommendation, name in zip(recommendations, names, strict=True):
            recommendation.variant = name
        if self._shadow_scorer and not self._awaited_models:
            self._shadow_scorer.score_batch(
                prefixes, visitors, recommendations, recommend, self._records.shadows
            )
        return recommendations

    def dispatch_by_variant[Request, Response](
        self,
        names: Sequence[str | None],
        batch: Sequence[Request],
        recommend: Callable[[Sequence[Request], Variant | None], list[Response]],
    ) -> list[Response]:
        """Call `recommend` once per distinct variant in `names`, and return the results in the order of `batch`."""
        if not self._variants:
            return recommend(batch, None)
        rows_by_name = defaultdict(list)
        for row, name in enumerate(names):
            rows_by_name[name].append(row)
        results: list[Any] = [None] * len(batch)
        for name, rows in rows_by_name.items():
            responses = recommend([batch[row] for row in rows], self._variants.get(name or ""))
            for row, result in zip(rows, responses, strict=True):
                results[row] = result
        return results

    def record_clicks(self, prefixes: Sequence[SessionPrefix]) -> None:
        if self._awaited_models:
            return
        if not self._variants:  # unattributed views are then unused, so skip their cost
            prefixes = [
                prefix for prefix in prefixes if prefix.click.recommendation_id or prefix.click.type != "view"
            ]
        visitor_hashes = {
            visitor_id: hash_id(visitor_id) for visitor_id in set(map(_get_visitor_id, prefixes))
        }
        for prefix in prefixes:
            click = prefix.click
            source = self._resolve_source(click.recommendation_id) if click.recommendation_id else None
            self._records.clicks.append(
                ClickRecord(
                    visitor_hashes[_get_visitor_id(prefix)],
                    click.timestamp,
                    click.type,
                    click.item_id if source or click.type != "view" else "",
                    click.revenue if click.type == "purchase" else None,
                    source,
                    click.currency or "",
                )
            )

    def record_events(self, events: Iterable[Click], refunds: Iterable[Refund] = ()) -> None:
        """Record the impressions in `events`, and `refunds`. Neither belongs to a session."""
        for event in () if self._awaited_models else events:
            if event.type == "impression" and (source := self._resolve_source(event.recommendation_id or "")):
                visitor = hash_id(event.visitor_id or event.session_id or "")
                self._records.impressions.append(ImpressionRecord(visitor, event.timestamp, source))
        self._records.refunds += (
            RefundRecord(
                hash_id(refund.visitor_id),
                refund.item_id,
                refund.amount,
                refund.currency or "",
                refund.purchase_timestamp,
            )
            for refund in refunds
        )

    def record_responses(self, responses: Iterable[tuple[str | None, Sequence[RecommendedItem]]]) -> None:
        """Count the items of `responses` to requests, given as (placement, list) pairs."""
        for placement, items in responses:
            self._count_lists(placement or REQUEST_PLACEMENT, [items])

    def drain_records(self) -> bytes | None:
        """Return and clear the serialised records, for `ExperimentResults.merge_records`. None if there are none."""
        records = self._records
        if not records and not self._response_counts:
            return None
        records.placement, records.experiment = self._click_placement, self._id
        records.awaited_models = self._awaited_models
        records.recommended = {
            placement: PlacementRecord(count, self._item_counts.pop(placement, Counter()))
            for placement, count in self._response_counts.items()
        }
        self._records, self._response_counts = ExperimentRecords(), Counter()
        return msgspec.msgpack.encode(records)

    def delete_visitor(self, visitor_id: str) -> None:
        self._records.delete_visitors([visitor_id])

    def _count_lists(self, placement: str, lists: Sequence[Sequence[RecommendedItem]]) -> None:
        if lists:
            self._response_counts[placement] += len(lists)
            if len(counts := self._item_counts[placement]) <= MAX_PLACEMENT_ITEMS:
                counts.update(map(_get_item_id, chain.from_iterable(lists)))

    def _resolve_source(self, response_id: str) -> AttributionSource | None:
        if (parsed := parse_response_id(response_id)) is None:
            self._records.unknown_ids += 1
            return None
        variant, placement = parsed
        if placement is None:
            placement = self._click_placement
        elif placement not in self._placements:  # bounds the placement cardinality that clients can create
            placement = REQUEST_PLACEMENT
        return AttributionSource(hash_id(response_id), variant, placement)


def _get_visitor_id(prefix: SessionPrefix) -> str:
    """Prefer `device_id`, so that a login-only event, such as a server-side order, counts for the user's device."""
    return prefix.device_id or prefix.click.visitor_id or prefix.session_id
