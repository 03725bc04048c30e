"""A streaming session recommender. In Python, start with `Recommender`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nextclick.api import Recommender
    from nextclick.settings.rules import Rules
    from nextclick_online_model.neural.networks.encoder import SessionEncoder
    from nextclick_online_model.plugins.checks import check_model
    from nextclick_online_model.plugins.river_model import RiverModel
    from nextclick_online_model.plugins.session_model import SessionModel
    from nextclick_streams.errors import UserError
    from nextclick_streams.events import CatalogEntry, Click, Recommendation, RecommendedItem

__version__ = "0.3.0"
__all__ = [
    "CatalogEntry",
    "Click",
    "Recommendation",
    "RecommendedItem",
    "Recommender",
    "RiverModel",
    "Rules",
    "SessionEncoder",
    "SessionModel",
    "UserError",
    "check_model",
]

# Names are imported lazily, which keeps `import nextclick` and `--help` fast.
_MODULE_BY_NAME = dict.fromkeys(__all__, "nextclick_streams.events") | {
    "Recommender": "nextclick.api",
    "RiverModel": "nextclick_online_model.plugins.river_model",
    "Rules": "nextclick.settings.rules",
    "SessionEncoder": "nextclick_online_model.neural.networks.encoder",
    "SessionModel": "nextclick_online_model.plugins.session_model",
    "UserError": "nextclick_streams.errors",
    "check_model": "nextclick_online_model.plugins.checks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'nextclick' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
