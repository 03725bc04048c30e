"""Drift alert types and their stored form."""

from typing import Literal

from msgspec import Struct, field

from nextclick_miner.graphlets.shapes import Edges
from nextclick_miner.storage.serialization import decode_state, read_format

DRIFT_FORMAT = 3
# (epoch ms, value) over an alert's two periods, in the unit of its `before` and `after`.
Chart = list[tuple[int, float]]
CHART_POINTS = 12  # for each period
Direction = Literal["up", "down"]


class Related(Struct):
    """A change reported as part of another alert. `edges` is empty for a value change."""

    attribute: str
    edges: Edges
    direction: Direction
    kind: str = "pattern"
    value: str | None = None


class Driver(Struct):
    """An item that contributed to a change, with its fraction of views in the alert's two periods."""

    item_id: str
    name: str
    before: float
    after: float


class Conversion(Struct):
    """Fraction of sessions with a purchase: `rate` among the affected sessions, `overall` among all sessions."""

    sessions: int
    rate: float
    overall: float


class Alert(Struct, kw_only=True):
    """A detected change. Timestamps are event time in epoch milliseconds."""

    id: str
    # "value", "step", "pattern", "rename", or a signal: "session_length", "hit_rate", "loss",
    # "new_items", "traffic".
    kind: str
    timestamp: int  # detection time
    start: int  # estimated change point
    direction: Direction | None  # None for a rename
    # A value's fraction of views, a step's or pattern's fraction of sessions, or a signal's mean.
    before: float
    after: float
    summary: str
    title: str = ""  # short description of the subject
    # First and last timestamp of the periods in which `before` and `after` were measured.
    before_period: tuple[int, int] | None = None
    after_period: tuple[int, int] | None = None
    attribute: str | None = None
    value: str | None = None
    former_value: str | None = None
    edges: Edges | None = None
    names: dict[str, str] = {}  # Catalogue display names of the values above and in `related`.
    items: list[Driver] = []
    conversion: Conversion | None = None
    examples: list[str] = []  # session ids
    # Updated after detection. `related` holds the first few of `related_count` changes.
    related: list[Related] = []
    related_count: int = 0


class AlertRecord(Struct):
    """An alert and the state needed to attach later detections to it."""

    alert: Alert
    at: int  # session indices
    start: int
    oldest_example: int = 0  # epoch ms
    # The fractions that the test used. For a value, every session has equal weight in them.
    tested: tuple[float, float] = (0.0, 0.0)
    chart: Chart = []


class StoredAlerts(Struct, kw_only=True):
    """The fields that every format of the serialized monitor state contains."""

    format: int = DRIFT_FORMAT
    records: list[AlertRecord] = field(name="told")


def read_stored_alerts(dump: bytes) -> list[Alert]:
    """Decode only the alerts from the serialized monitor state `dump`."""
    read_format(dump, DRIFT_FORMAT, "The drift state")
    return [record.alert for record in decode_state(dump, StoredAlerts).records]
