"""The learner's mining stage: counts patterns in closed sessions and detects drift."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, groupby, product

import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.learning.webhook import Outbox
from nextclick.settings import Settings
from nextclick_miner.drift.alerts import Alert
from nextclick_miner.drift.metadata import SessionDetails
from nextclick_miner.drift.monitor import DriftMonitor
from nextclick_miner.miner import MinedBatch, Miner
from nextclick_miner.storage.blocks import Value
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.events import CART, PURCHASE, Session


class MiningStage:
    def __init__(self, settings: Settings, catalog: Catalog, store: PatternStore | None = None) -> None:
        self.catalog, self._describer = catalog, CatalogDescriber(catalog)
        self._restricted_attributes: list[str] | None = None
        self.miner = Miner(settings.window_ms, settings.min_support, store, settings.patterns)
        self.drift = DriftMonitor(settings.drift)
        self.outbox = Outbox()
        for name, part in (("drift", self.drift), ("outbox", self.outbox)):
            if store is not None and (dump := store.get_blob(name)) is not None:
                part.load_state(dump)

    def restrict_attributes(self, attributes: list[str]) -> None:
        """Mine and monitor only `attributes`. Drift signals are monitored only if `attributes` is empty."""
        self._restricted_attributes = attributes
        for name in {*self.miner.attributes, *self.drift.attributes}.difference(attributes):
            self.miner.drop_attribute(name)
            self.drift.drop_attribute(name)

    def learn_sessions(self, sessions: Sequence[Session], signals: Mapping[str, np.ndarray]) -> list[Alert]:
        """Mine `sessions` and return drift alerts. Each array in `signals` has one value per session."""
        mined, details = self._mine_sessions(sessions)
        session_ids = [session.session_id for session in sessions]
        alerts = self.drift.observe_sessions(
            mined, session_ids, signals, details, watch_signals=not self._restricted_attributes
        )
        self.outbox.add_alerts(alerts)
        return alerts

    def add_sessions(self, sessions: Sequence[Session]) -> MinedBatch:
        """Count the patterns in `sessions` without drift detection."""
        return self._mine_sessions(sessions)[0]

    def record_losses(self, losses: np.ndarray, now: int) -> list[Alert]:
        alerts = self.drift.observe_signal("loss", losses, now) if len(losses) else []
        self.outbox.add_alerts(alerts)
        return alerts

    def delete_sessions(self, session_ids: Iterable[str]) -> bool:
        """Delete `session_ids` from the drift state. Return whether the last commit may contain any of them."""
        return self.drift.delete_sessions(session_ids)

    def expire_ids(self, before_ms: int) -> None:
        self.drift.expire_examples(before_ms)

    def commit_state(self, blobs: Mapping[str, bytes | None], into: PatternStore | None = None) -> None:
        """Write the patterns, the drift state and `blobs` in one synced batch."""
        self.miner.commit(
            {"drift": self.drift.dump_state(), "outbox": self.outbox.dump_state(), **blobs}, into=into
        )

    def get_sizes(self) -> dict[str, int]:
        return self.miner.get_sizes() | self.drift.get_sizes() | {"undelivered_alerts": len(self.outbox)}

    def _mine_sessions(self, sessions: Sequence[Session]) -> tuple[MinedBatch, SessionDetails]:
        has_purchase = [PURCHASE in session.types for session in sessions]
        lists, orders, purchases = [session.items for session in sessions], [], []
        for session_index, session in enumerate(sessions):
            if has_purchase[session_index] or CART in session.types:
                lists[session_index], spans = _extract_steps(session)
                if session.types.count(PURCHASE) > 1:
                    purchases.append(session_index)
                orders += [(session_index, start, stop) for start, stop in spans]
        item_ids, offsets = list(chain.from_iterable(lists)), [0, *accumulate(map(len, lists))]
        names = (
            self.catalog.attributes if self._restricted_attributes is None else self._restricted_attributes
        )
        values = {name: self._describer.get_values(name, item_ids) for name in names}
        step_values = {name: column.copy() for name, column in values.items()}
        for column, (session_index, start, stop) in product(step_values.values(), orders):
            # The lines of an order have no sequence, so they form no steps.
            column[offsets[session_index] + start : offsets[session_index] + stop] = [None] * (stop - start)
        is_purchase = np.zeros(len(item_ids), bool)
        for index in purchases:
            session = sessions[index]
            bought = {
                item for item, kind in zip(session.items, session.types, strict=True) if kind == PURCHASE
            }
            is_purchase[offsets[index] : offsets[index + 1]] = [item in bought for item in lists[index]]
        ends, visitors = [each.end for each in sessions], [each.visitor_id for each in sessions]
        mined = self.miner.add_sessions(ends, np.array(offsets), step_values, visitors)
        return mined, SessionDetails(
            item_ids,
            values,
            np.array(has_purchase, bool),
            self._describer,
            is_purchase if purchases else None,
        )


class CatalogDescriber:
    """Adapts `Catalog` to the miner's interface for attribute values and display names."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def get_values(self, attribute: str, item_ids: Sequence[str]) -> list[Value]:
        return list(self._catalog.get_mined_labels(item_ids, attribute))

    def get_item_name(self, item_id: str) -> str:
        return self._catalog.get_title(item_id) or item_id

    def get_value_name(self, attribute: str, value: str) -> str:
        return self._catalog.get_display_name(attribute, value)


def _extract_steps(session: Session) -> tuple[list[str], list[tuple[int, int]]]:
    """Return the item ids to mine, and the index ranges of those purchased at one timestamp.

    Consecutive view, cart and purchase events on one item form one step. Two consecutive views are two steps.
    """
    items, types, times = session.items, session.types, session.times
    kept = [
        index
        for index, item in enumerate(items)
        if not (index and item == items[index - 1] and (types[index] or types[index - 1]))
    ]
    orders, start = [], 0
    for (kind, _), lines in groupby(kept if times else (), lambda index: (types[index], times[index])):
        stop = start + len(list(lines))
        if kind == PURCHASE and stop - start > 1:
            orders.append((start, stop))
        start = stop
    return [items[index] for index in kept], orders
