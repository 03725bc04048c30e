"""The catalogue and session metadata that drift detection needs besides attribute values."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nextclick_miner.storage.blocks import Value


class Describer(Protocol):
    def get_values(self, attribute: str, item_ids: Sequence[str]) -> list[Value]:
        """Return the current value of `attribute` for each of `item_ids`, as the miner would receive it."""

    def get_item_name(self, item_id: str) -> str: ...

    def get_value_name(self, attribute: str, value: str) -> str: ...


class SessionDetails(NamedTuple):
    item_ids: Sequence[str]  # for each click
    values: Mapping[str, Sequence[Value]]  # of those items, by attribute
    bought: np.ndarray  # bool, for each session
    describer: Describer
    # bool, for each click; None if no session bought two items. The miner saw no value for an order's lines.
    is_purchase: np.ndarray | None = None


def to_value_tuple(value: Value) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()
