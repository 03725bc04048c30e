"""Every setting and its default."""

import dataclasses
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from nextclick.settings.campaigns import Campaign
from nextclick.settings.catalog import CatalogSettings
from nextclick.settings.durations import parse_duration_ms
from nextclick.settings.http import HttpSettings
from nextclick.settings.learning import LearningSettings
from nextclick.settings.placements import Placement
from nextclick.settings.rules import MAX_K, Rules
from nextclick.settings.storefront import StorefrontSettings
from nextclick.settings.variants import Variant, compute_traffic_shares
from nextclick_miner.settings import DriftSettings, PatternSettings
from nextclick_online_model.settings import ModelSettings
from nextclick_streams.errors import UserError
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.settings import KafkaSettings

Overlap = Literal["refuse", "skip", "learn"]

_URL_CREDENTIALS = re.compile(r"(?<=://)[^,]*@")


class Settings(Struct, frozen=True, kw_only=True):
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    k: Annotated[int, Meta(ge=1, le=MAX_K)] = 20
    window: str = "28d"
    min_support: Annotated[int, Meta(ge=1, le=2**31 - 1)] = 2
    session_gap: str = "30m"
    retention: str = "400d"
    # The maximum time from a click on a recommendation to a sale that is attributed to it.
    attribution: str = "7d"
    # The policy for clicks in an already learned period that is too old for deduplication.
    overlap: Overlap = "refuse"
    # The placement used for responses to clicks.
    placement: str | None = None
    model: ModelSettings = field(default_factory=ModelSettings)
    learning: LearningSettings = field(default_factory=LearningSettings)
    rules: Rules = field(default_factory=Rules)
    placements: dict[str, Placement] = {}
    campaigns: dict[str, Campaign] = {}
    variants: dict[str, Variant] = {}
    input: InputSettings = field(default_factory=InputSettings)
    catalog: CatalogSettings = field(default_factory=CatalogSettings)
    patterns: PatternSettings = field(default_factory=PatternSettings)
    drift: DriftSettings = field(default_factory=DriftSettings)
    kafka: KafkaSettings = field(default_factory=KafkaSettings)
    http: HttpSettings = field(default_factory=HttpSettings)
    storefront: StorefrontSettings = field(default_factory=StorefrontSettings)
    # The key paths that the config file set, so that keys removed from the file revert to their defaults.
    from_file: tuple[tuple[str, ...], ...] = ()

    def __post_init__(self) -> None:
        # msgspec leaves a dataclass's defaults as class attributes, and then omits them when encoding.
        msgspec.structs.force_setattr(self, "model", dataclasses.replace(self.model))
        _ = self.window_ms
        parse_duration_ms("attribution", self.attribution)
        compute_traffic_shares(self.variants)
        if self.retention_ms < self.gap_ms:
            raise UserError(
                "retention is shorter than session_gap, but an open session needs its visitor's id"
            )
        if self.rules.exclude is None:
            msgspec.structs.force_setattr(
                self, "rules", msgspec.structs.replace(self.rules, exclude="current")
            )

    @property
    def window_ms(self) -> int | None:
        return None if self.window == "all" else parse_duration_ms("window", self.window)

    @property
    def gap_ms(self) -> int:
        return parse_duration_ms("session_gap", self.session_gap)

    @property
    def retention_ms(self) -> int:
        return parse_duration_ms("retention", self.retention)

    def to_public_dict(self) -> dict[str, Any]:
        """Return the settings as built-in types without secrets, for reports and logs."""
        data = msgspec.to_builtins(self)
        del data["http"]["token"], data["kafka"]["client"], data["from_file"]
        if registry := self.input.schema_registry:
            data["input"]["schema_registry"] = _URL_CREDENTIALS.sub("", registry)
        return data
