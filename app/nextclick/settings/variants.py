"""The `[variants.NAME]` settings: the groups of an A/B experiment and their overrides."""

import re
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from nextclick.settings.rules import Rules
from nextclick_streams.errors import UserError
from nextclick_streams.events import ClickType

# The group of visitors assigned to no variant. It uses the base settings.
CONTROL = "control"
MAX_VARIANTS = 20
_SHARE_TOLERANCE = 0.011  # accepts three shares of 0.33


class Variant(Struct, frozen=True, forbid_unknown_fields=True):
    """`rules` are added to the configured rules. A `shadow` is scored on its `share` of visitors but never served."""

    share: Annotated[float, Meta(ge=0, le=1)] | None = None
    model: str | None = None
    rules: Rules | None = None
    goal: ClickType | None = None
    shadow: bool = False


def compute_traffic_shares(variants: Mapping[str, Variant]) -> dict[str, float]:
    """Return the normalised share of each non-shadow variant, baseline first. Raise `UserError` if invalid."""
    if len(variants) > MAX_VARIANTS:
        raise UserError(f"There are {len(variants)} variants. Keep at most {MAX_VARIANTS}.")
    shares = {}
    for name, variant in variants.items():
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise UserError(f"The variant name {name!r} must be 1 to 64 letters, digits, _ or -.")
        if not variant.shadow:
            if variant.share is None:
                raise UserError(f"variants.{name} has no share. Give it one, such as share = 0.5.")
            shares[name] = variant.share
    total = sum(shares.values())
    if total > 1 + _SHARE_TOLERANCE or (total < 1 - _SHARE_TOLERANCE and CONTROL in variants):
        raise UserError(f"The variants' shares add up to {total:g}. Make them add up to 1.")
    if total < 1 - _SHARE_TOLERANCE:
        shares[CONTROL], total = 1 - total, 1
    return {name: shares[name] / total for name in sorted(shares, key=lambda name: (name != CONTROL, name))}


def get_variant_models(variants: Mapping[str, Variant]) -> list[str]:
    """Return the sorted model names of `variants`. These models take their other settings from `[model]`."""
    return sorted({variant.model for variant in variants.values() if variant.model})
