"""Deterministic variant assignment. It depends only on the visitor id and the settings, so all workers agree."""

from bisect import bisect_right
from collections.abc import Mapping
from hashlib import blake2b
from itertools import accumulate
from typing import Any

import msgspec

from nextclick.settings.variants import Variant, compute_traffic_shares


def hash_id(text: str) -> int:
    """Return the 64-bit hash that replaces an id in all experiment records and state."""
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


def compute_experiment_id(variants: Mapping[str, Variant]) -> int:
    """Return a hash of the served `variants`. It is 0 without variants, and independent of the shadows."""
    served = {name: variant for name, variant in variants.items() if not variant.shadow}
    canonical = _remove_empty_values(msgspec.to_builtins(served, order="sorted"))
    return hash_id(msgspec.json.encode(canonical).decode()) if variants else 0


def _remove_empty_values(value: Any) -> Any:
    """Remove unset options, so that a release that adds an option keeps the experiment's id."""
    if not isinstance(value, dict):
        return value
    return {key: _remove_empty_values(item) for key, item in value.items() if item not in (None, {}, [], ())}


class VariantAssigner:
    def __init__(self, variants: Mapping[str, Variant]) -> None:
        self.shares = compute_traffic_shares(variants)
        self._names = list(self.shares)
        self._boundaries = list(accumulate(self.shares.values()))[:-1]
        # Salting with the variant names rerandomises each new experiment, which prevents carry-over bias.
        self._salt = " ".join(self._names)
        self._shadows = {
            name: 1.0 if variant.share is None else variant.share
            for name, variant in variants.items()
            if variant.shadow
        }

    def assign_variant(self, visitor_hash: int) -> str:
        return self._names[bisect_right(self._boundaries, _hash_to_unit_interval(self._salt, visitor_hash))]

    def assign_shadows(self, visitor_hash: int) -> list[str]:
        return [
            name
            for name, share in self._shadows.items()
            if _hash_to_unit_interval(f"shadow {name}", visitor_hash) < share
        ]


def _hash_to_unit_interval(salt: str, visitor_hash: int) -> float:
    return hash_id(f"{salt}\0{visitor_hash}") % 2**53 / 2**53
