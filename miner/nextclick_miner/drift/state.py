"""The monitor's serialized state, and its migration from format 1."""

from typing import Any

import msgspec
import numpy as np

from nextclick_miner.drift.alerts import DRIFT_FORMAT, StoredAlerts
from nextclick_miner.drift.attribute import AttributeTrackerState
from nextclick_miner.drift.detector import LOG_COLUMNS
from nextclick_miner.drift.periods import PERIODS, Periods
from nextclick_miner.drift.recent import RecentState
from nextclick_miner.drift.seasonality import SeasonalityState
from nextclick_miner.drift.signals import SignalState
from nextclick_miner.drift.views import ViewLog, ViewsState
from nextclick_miner.storage.serialization import SparseCounts, decode_state, encode_state, read_format


class MonitorState(StoredAlerts, kw_only=True):
    recent: RecentState
    periods: Periods
    attributes: dict[str, AttributeTrackerState]
    items: ViewsState
    signals: dict[str, SignalState]
    last_visitor: int


def decode_monitor_state(dump: bytes) -> MonitorState:
    if read_format(dump, DRIFT_FORMAT, "The drift state") == 1:
        dump = encode_state(_migrate_format_1(msgspec.msgpack.decode(dump)))
    return decode_state(dump, MonitorState)


def _migrate_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1, which tracked only patterns, in contiguous periods.

    Tracking of values, steps and items starts at the next session.
    """
    recent, periods = old["recent"], old["periods"]
    times = _decode_array(recent["times"])
    next_session = recent["first"] + len(times)
    recent |= {"clicks": np.zeros(len(times), np.int32), "bought": np.zeros(len(times), bool)}
    periods["starts"] = periods["start"] + periods["width"] * np.arange(periods["used"])
    periods["latest"] = int(times.max(initial=0))
    no_views, attributes = ViewLog(next_session).get_state_dict(), {}
    for name, detector in old["watches"].items():
        counts = (
            (len(_decode_array(detector["watched"])), PERIODS),
            _decode_array(detector["period_cells"]),
            _decode_array(detector["period_counts"]),
        )
        detector |= {
            "labels": [label or "" for label in detector["labels"]],
            "log": list(_decode_array(detector["log"]).T[LOG_COLUMNS]),
            "period_counts": SparseCounts(*counts),
            "dispersions": np.ones(0),
            "rhythms": SeasonalityState(detector["floor"]),
        }
        no_counts = SparseCounts.from_dense(np.zeros((0, PERIODS), np.int32))
        attributes[name] = AttributeTrackerState(
            {"pattern": detector}, no_views, no_counts, np.zeros(PERIODS, np.int64), np.zeros(0, np.int32), {}
        )
    return old | {"attributes": attributes, "items": no_views}


def _decode_array(packed: list[Any]) -> np.ndarray:
    return decode_state(encode_state(packed), np.ndarray)
