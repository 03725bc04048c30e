"""Computes each target's rank, and the metrics that need the whole recommendation list."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, compress, repeat

import numpy as np
from numpy.typing import NDArray

from nextclick.catalog.catalog import Catalog
from nextclick.serving.item_list import ItemList
from nextclick_online_model.data.ranking import PLUGIN_MODEL, REASONS
from nextclick_simulator import metrics_lists
from nextclick_simulator.metrics import DEPTH, compute_gains
from nextclick_simulator.subsets import EvaluationQueries, IntArray

ATTRIBUTE_METRIC_CUTOFF = 10

MetricKey = tuple[str, ...]


class ItemAttributeTable:
    """Dense indices for the log's items and their attribute values, shared by all models."""

    def __init__(self, item_ids: Sequence[str], catalog: Catalog) -> None:
        self.clicked_item_count = len(item_ids)
        all_ids = dict.fromkeys(chain(item_ids, catalog.get_item_ids()))
        self.index_by_item_id = {item_id: index for index, item_id in enumerate(all_ids)}
        # Each array ends with a sentinel, so that index -1 maps to -1.
        self.values: dict[str, IntArray] = {
            attribute: np.append(catalog.encode_mined_values(list(all_ids), attribute)[0], -1)
            for attribute in catalog.attributes
        }

    def encode_lists(self, lists: Sequence[Sequence[str]], depth: int) -> IntArray:
        """Return the item indices of `lists` with shape [len(lists), depth], padded with -1."""
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        indices = np.full((len(lists), max(depth, int(lengths.max()))), -1)
        indices[np.arange(indices.shape[1]) < lengths[:, None]] = np.fromiter(
            map(self.index_by_item_id.get, chain.from_iterable(lists), repeat(-1)), np.int64, lengths.sum()
        )
        return indices[:, :depth]


class ListMetrics:
    """Accumulates list metrics. With `lookahead`, each list is also scored against the clicks after its target."""

    def __init__(self, table: ItemAttributeTable, k: int, lookahead: bool, is_padded: bool) -> None:
        """With `is_padded`, the metrics exclude fallback items, and `padded_ranks` includes them."""
        self._is_padded, self.padded_ranks = is_padded, list[NDArray[np.int16]]()
        self._table, self._depth, self._lookahead = table, min(k, DEPTH), lookahead
        self._recommended_mask = np.zeros(len(table.index_by_item_id) + 1, bool)
        self._sums: dict[MetricKey, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))

    def add_responses(
        self, test: EvaluationQueries, query_indices: IntArray, responses: Sequence[ItemList]
    ) -> NDArray[np.int16]:
        """Accumulate the metrics of `responses`, and return their targets' ranks.

        `query_indices` must be ascending.
        """
        targets = slice(*np.searchsorted(test.query_indices, [query_indices[0], query_indices[-1] + 1]))
        rows = np.searchsorted(query_indices, test.query_indices[targets])
        lists = self._table.encode_lists([response.item_ids for response in responses], self._depth)[rows]
        following = test.part.get_following_items(test.clicks[targets], max(metrics_lists.LOOKAHEADS))
        if self._is_padded:
            self.padded_ranks.append(metrics_lists.find_match_ranks(lists, following[:, 0]))
            is_scored = REASONS[PLUGIN_MODEL].__eq__
            scored = [
                list(compress(response.item_ids, map(is_scored, response.reasons))) for response in responses
            ]
            lists = self._table.encode_lists(scored, self._depth)[rows]
        if test.candidates is None:
            self._recommended_mask[lists] = True
            for key, values in self._iter_metric_values(lists, following):
                self._sums[key] += values.sum(dtype=np.float64), len(values)
        return metrics_lists.find_match_ranks(lists, following[:, 0])

    def compute_means(self) -> dict[MetricKey, float]:
        means = {key: float(total / count) for key, (total, count) in self._sums.items() if count}
        if self._recommended_mask.any():
            means["lists", f"coverage@{self._depth}"] = float(
                self._recommended_mask[: self._table.clicked_item_count].mean()
            )
        return means

    def _iter_metric_values(
        self, lists: IntArray, following: IntArray
    ) -> Iterator[tuple[MetricKey, NDArray[np.floating]]]:
        depth, top = self._depth, min(self._depth, ATTRIBUTE_METRIC_CUTOFF)
        for count, scores in (
            metrics_lists.compute_lookahead_metrics(lists, following).items() if self._lookahead else ()
        ):
            for metric, values in scores.items():
                yield ("next", str(count), f"{metric}@{min(depth, metrics_lists.LOOKAHEAD_CUTOFF)}"), values
        for attribute, value_by_item in self._table.values.items():
            ranked_list, target_values = value_by_item[lists], value_by_item[following[:, 0]]
            ranks = metrics_lists.find_match_ranks(ranked_list, target_values)[target_values >= 0]
            for metric in (f"hr@{top}", f"mrr@{top}"):
                yield ("attributes", attribute, metric), compute_gains(ranks, metric)
            diversity = metrics_lists.compute_diversity(ranked_list)
            yield ("attributes", attribute, f"diversity@{depth}"), diversity[~np.isnan(diversity)]
