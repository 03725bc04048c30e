"""Computes the exported lists in batches, as data frames with one row per recommended item."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain

import msgspec
import numpy as np
import polars as pl

from nextclick.catalog.updates import DELETED, LISTED
from nextclick.roles.worker import Worker
from nextclick.serving.item_list import ItemList
from nextclick.serving.request import RecommendationRequest
from nextclick.serving.validation import describe_unknown_names
from nextclick_online_model.arrays import expand_ranges
from nextclick_streams.errors import UserError
from nextclick_streams.events import Context

_BATCH_SIZE = 1024
_SCHEMA = {"rank": pl.Int32, "item_id": pl.String, "score": pl.Float64, "reason": pl.String}


class ListExporter:
    """Answers `request` for each visitor or each item, as `worker` does over HTTP. Records nothing."""

    def __init__(
        self, worker: Worker, request: RecommendationRequest, by_item: bool, fields: Sequence[str]
    ) -> None:
        self._worker, self._request, self._by_item = worker, request, by_item
        self._key = "source_item_id" if by_item else "visitor_id"
        self._fields = [name for name in dict.fromkeys(fields) if name not in (self._key, *_SCHEMA)]
        self.schema = pl.Schema({self._key: pl.String, **_SCHEMA, **dict.fromkeys(self._fields, pl.String)})
        for problem in describe_unknown_names(self._fields, worker.catalog, "--fields"):
            raise UserError(problem)
        # Rejects an unknown placement before any work, and syncs the catalogue index.
        worker.engine.rank_batch(worker.version, [(request, Context())])

    def list_source_items(self) -> list[str]:
        """Return the ids that can have a page, also those that are out of stock."""
        index, version = self._worker.engine.index, self._worker.version
        statuses = index.catalog.table.statuses[index.rows]
        is_source = (
            statuses == LISTED
            if index.complete
            else (statuses > DELETED) | (version.clicked & (statuses != DELETED))
        )
        if index.is_alias is not None:
            is_source &= ~index.is_alias
        return version.get_item_ids(np.flatnonzero(is_source)).tolist()

    def iter_frames(self, contexts: Iterable[tuple[str, Context]]) -> Iterator[tuple[pl.DataFrame, int]]:
        """Yield the rows of each batch of (key, context) pairs, and the batch's size."""
        for batch in batched(contexts, _BATCH_SIZE, strict=False):
            yield self._build_frame([key for key, _ in batch], self._rank_batch(batch)), len(batch)

    def _rank_batch(self, batch: Sequence[tuple[str, Context]]) -> list[ItemList]:
        worker, request = self._worker, self._request
        if self._by_item:
            requests = [(msgspec.structs.replace(request, items=[key]), context) for key, context in batch]
            return worker.engine.rank_batch(worker.version, requests)
        return worker.experiment.dispatch_by_variant(
            [worker.experiment.get_variant(context.device_id or key) for key, context in batch],
            [(request, context) for _, context in batch],
            lambda requests, variant: worker.engine.rank_batch(worker.version, requests, variant),
        )

    def _build_frame(self, keys: list[str], lists: list[ItemList]) -> pl.DataFrame:
        lengths = np.array([len(items) for items in lists])
        item_ids = list(chain.from_iterable(items.item_ids for items in lists))
        columns = [
            pl.Series(keys, dtype=pl.String).gather(np.repeat(np.arange(len(keys)), lengths)),
            expand_ranges(np.ones_like(lengths), lengths),
            item_ids,
            list(chain.from_iterable(items.scores for items in lists)),
            list(chain.from_iterable(items.reasons for items in lists)),
            *(
                [", ".join(texts) or None for texts in self._worker.catalog.get_value_lists(item_ids, name)]
                for name in self._fields
            ),
        ]
        return pl.DataFrame(dict(zip(self.schema, columns, strict=True)), self.schema)
