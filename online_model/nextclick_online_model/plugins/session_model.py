"""The interface of pure-Python plugin models."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class SessionModel(ABC):
    """Learns from sessions of item ids and scores next items.

    A subclass may define a dataclass `Settings`. Rules, fallbacks and serving are handled by the caller.

    If `learn` or `scores` declares a parameter `events`, it also receives a list with the `item_id`, `timestamp`,
    `type` and `attributes` of each click. `fit` then receives one such list per session.
    """

    @dataclass
    class Settings:
        pass

    def __init__(self, settings: Any, seed: int) -> None:
        self.settings, self.seed = settings, seed

    @abstractmethod
    def learn(self, session: list[str]) -> None:
        """Learn one closed session, oldest click first."""

    @abstractmethod
    def scores(self, session: list[str]) -> Mapping[str, float]:
        """Return scores for any number of items that may follow `session`; higher is likelier.

        Must not modify the model.
        """

    def fit(self, sessions: list[list[str]]) -> None:
        """Learn all training `sessions`, as passed by `evaluate`."""
        for session in sessions:
            self.learn(session)

    def retire(self, item_ids: list[str]) -> None:  # noqa: B027
        """Free the memory used for `item_ids`, which were removed from the catalogue and are never recommended."""

    def dump(self) -> bytes:
        """Serialise the learned state. The default encodes the instance attributes, which must be plain data."""
        from nextclick_online_model.plugins import (
            attributes,  # Deferred: parsing settings imports this module, and must not import numpy.
        )

        learned = {name: value for name, value in vars(self).items() if name not in ("settings", "seed")}
        return json.dumps(attributes.encode_attributes(learned, type(self).__name__)).encode()

    def restore(self, data: bytes) -> None:
        """Load `data`, as returned by `dump`, into a new instance."""
        from nextclick_online_model.plugins import attributes

        attributes.restore_attributes(self, json.loads(data), type(self).__name__)
