"""The learner's state, as the dashboard reads it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from nextclick.catalog.catalog import Catalog
    from nextclick.roles.learner import Learner
    from nextclick.roles.worker import Worker
    from nextclick.runtimes.embedded import EmbeddedRuntime
    from nextclick.settings import Settings
    from nextclick_miner.drift.alerts import Alert


@dataclass(frozen=True)
class DashboardView:
    """Read `learner`, its catalogue and its monitor under `lock`."""

    settings: Settings
    lock: AbstractContextManager[Any]
    learner: Learner
    # Of the version that the workers serve.
    model_label: str
    # What other processes mine, and their alerts.
    remote_attributes: Sequence[str] = ()
    remote_alerts: Sequence[Alert] = ()

    @classmethod
    def from_runtime(cls, runtime: EmbeddedRuntime) -> Self:
        return cls(runtime.settings, runtime.lock, runtime.learner, runtime.worker.version.label)

    @property
    def catalog(self) -> Catalog:
        return self.learner.mining.catalog


def get_display_names(
    owner: DashboardView | Worker, values: Iterable[tuple[str, str]]
) -> list[tuple[str, str, str]]:
    """Return (attribute, value, name) for each of `values` that has a display name in `owner.catalog`."""
    distinct, catalog = set(values), owner.catalog
    with owner.lock:
        named = [
            (attribute, value, catalog.get_display_name(attribute, value)) for attribute, value in distinct
        ]
    return sorted((attribute, value, name) for attribute, value, name in named if name != value)
