"""Adapts a `river.reco` ranker to next-item recommendation."""

import random
from abc import abstractmethod
from collections import defaultdict
from itertools import pairwise
from typing import Any

from nextclick_online_model.plugins.session_model import SessionModel


class RiverModel(SessionModel):
    """Treats the viewed item as the ranker's user, with label 1 for the next item and 0 for random negatives.

    A ranker scores one pair per call, so only the most recent successors of the viewed item are scored.
    """

    negatives = 3
    candidates = 100

    def __init__(self, settings: Any, seed: int) -> None:
        super().__init__(settings, seed)
        self.ranker = self.build()
        self.random = random.Random(seed)
        self.followers: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.items: list[str] = []

    @abstractmethod
    def build(self) -> Any:
        """Return a new ranker, configured from `self.settings` and `self.seed`."""

    def learn(self, session: list[str]) -> None:
        for viewed, following in pairwise(session):
            if viewed not in self.followers:
                self.items.append(viewed)
            followers = self.followers[viewed]
            followers.pop(following, None)
            followers[following] = None
            if len(followers) > self.candidates:
                del followers[next(iter(followers))]
            self.ranker.learn_one(viewed, following, 1.0)
            for other in self.random.choices(self.items, k=self.negatives):
                self.ranker.learn_one(viewed, other, float(other == following))

    def scores(self, session: list[str]) -> dict[str, float]:
        viewed = session[-1]
        return {item: self.ranker.predict_one(viewed, item) for item in self.followers.get(viewed, ())}

    def retire(self, item_ids: list[str]) -> None:
        for item in item_ids:
            self.followers.pop(item, None)
        self.items = list(self.followers)
