"""The specification of an evaluation task. Imports no numerical library."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from nextclick_streams.errors import UserError
from nextclick_streams.events import CLICK_TYPES, ClickType

Protocol = Literal[
    "split",
    "periods",
    "return-visit",
    "rest-of-order",
    "next-cart",
    "next-purchase",
    "last-item",
    "new-items",
]
ShiftKind = Literal["abrupt", "partial", "gradual", "undone"]
_STREAMING_TARGET_TYPES: dict[str, ClickType] = {"next-cart": "cart", "next-purchase": "purchase"}


@dataclass(frozen=True)
class Task:
    """An evaluation task. With `validation`, the last training clicks replace the test clicks."""

    protocol: Protocol = "split"
    # None selects the protocol's target type.
    goal: ClickType | None = None
    validation: bool = False
    # Under the new-items protocol, items whose id matches this regular expression are excluded from training.
    new_items: str = "7$"
    # Do not train on the clicks whose split is `valid`.
    skip_valid: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "goal", self.goal or self.target_type)
        for name, known in (("protocol", get_args(Protocol)), ("goal", CLICK_TYPES)):
            if getattr(self, name) not in known:
                raise UserError(f"There is no {name} {getattr(self, name)!r}. Use one of {', '.join(known)}.")
        try:
            re.compile(self.new_items)
        except re.error as error:
            raise UserError(f"--new-items {self.new_items!r} is no regular expression: {error}.") from None

    @property
    def target_type(self) -> ClickType:
        """The event type of the targets. `view` accepts every type."""
        return _STREAMING_TARGET_TYPES.get(self.protocol, self.goal or "view")

    @property
    def is_streaming(self) -> bool:
        """Whether queries are answered during a replay, and each has a set of targets."""
        return self.protocol in _STREAMING_TARGET_TYPES

    @property
    def is_daily(self) -> bool:
        """Whether the model is trained incrementally by day, and each query has a set of targets."""
        return self.protocol in ("return-visit", "rest-of-order")

    @property
    def is_per_click(self) -> bool:
        """Whether every click of a test session produces a query."""
        return self.protocol in ("split", "periods")

    @property
    def exclude(self) -> Literal["none", "seen"]:
        return "none" if self.is_per_click else "seen"

    def select_held_out(self, item_ids: Iterable[str]) -> list[str]:
        """Return the `item_ids` that match `new_items`, sorted so that their order leaks nothing about the clicks."""
        return sorted(filter(re.compile(self.new_items).search, item_ids))
