"""Model settings. Importing this module loads neither torch nor numba."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, Literal

ModelName = Literal["hybrid", "fapat", "cspm", "neighbours", "repeat", "popular"]
Device = Literal["auto", "cpu", "cuda"]
Kind = Literal["next", "similar", "together", "bestsellers", "trending"]
Goal = Literal["view", "cart", "purchase"]
PatternSignal = Literal["next_value", "completion", "lift"]

MAX_ATTRIBUTES = 8
# The maximum number of recent session clicks that a model reads.
CONTEXT = 50
# Settings that determine a model's tensors and their shapes. The others may change at any restart.
ARCHITECTURE_SETTINGS = ("name", "neural", "sources", "dimensions")
MAX_SOURCES = 4
MAX_NEIGHBOURS = 1_000


class DeviceError(RuntimeError):
    """The device that `model.device` requires cannot train."""


@dataclass(frozen=True)
class ModelSettings:
    # A `ModelName` or a plugin name.
    name: str = "hybrid"
    neural: Literal["fapat", "cspm", "none"] = "cspm"
    device: Device = "auto"
    # Plugins that supply candidates to the hybrid, and the plugins' settings.
    sources: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    dimensions: int = 64
    dropout: float = 0.25
    scale: float = 15.0
    # None, here and for `replay`, selects a default for the device.
    negatives: int | None = None
    batch_targets: int = 512
    learning_rate: float = 0.002
    embedding_rate: float = 0.1
    replay: float | None = None
    max_epochs: int = 8
    remembered_clicks: int = 4_000_000
    neighbours: int = 150
    item_dropout: float = 0.3

    patterns: bool = True
    pattern_signals: tuple[PatternSignal, ...] = ("next_value", "completion", "lift")
    event_context: bool = True
    history: bool = True
    content: bool = True
    adapt_to_drift: bool = True
    repeat_term: bool = True
    graph_attention: bool = True
    readout: bool = True
    temporal_mixer: bool = True
    feature_mixer: bool = True
    # None selects 0.1 for CSPM, and 0 for the hybrid's network.
    contrastive_weight: float | None = None
    # Whether a standalone network searches a faiss index instead of scoring every item.
    approximate_search: bool = False

    def __post_init__(self) -> None:
        counts = ("dimensions", "negatives", "batch_targets", "max_epochs", "remembered_clicks")
        for name in (*counts, "scale", "learning_rate", "embedding_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < 2**29:
                raise ValueError(f"`{name}` must be above 0 and below {2**29}")
        for name, limit in (
            ("dropout", 1),
            ("item_dropout", 1),
            ("replay", 100),
            ("contrastive_weight", 100),
        ):
            if not 0 <= (getattr(self, name) or 0) < limit:
                raise ValueError(f"`{name}` must be at least 0 and below {limit}")
        if not 1 <= self.neighbours <= MAX_NEIGHBOURS:
            raise ValueError(f"`neighbours` must be from 1 to {MAX_NEIGHBOURS:,}")
        if self.approximate_search and not find_spec("faiss"):
            raise ValueError('`approximate_search` needs faiss; install it with: pip install ".[large]"')
        if len(self.sources) > MAX_SOURCES:
            raise ValueError(f"`sources` can name at most {MAX_SOURCES} models")

    def copy_architecture_from(self, stored: "ModelSettings") -> "ModelSettings":
        """Return these settings with the `ARCHITECTURE_SETTINGS` fields taken from `stored`."""
        return replace(self, **{name: getattr(stored, name) for name in ARCHITECTURE_SETTINGS})
