"""A model in plain Python: transition counts from the last three items, weighted by recency.

nextclick evaluate clicks.parquet --model examples/models/markov.py:Markov
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from nextclick import SessionModel


class Markov(SessionModel):
    @dataclass
    class Settings:
        decay: float = 0.5

    def __init__(self, settings: Settings, seed: int) -> None:
        super().__init__(settings, seed)
        self.followers = defaultdict(Counter)

    def learn(self, session: list[str]) -> None:
        for item, following in pairwise(session):
            self.followers[item][following] += 1

    def scores(self, session: list[str]) -> dict[str, float]:
        scores = Counter()
        for age, item in enumerate(reversed(session[-3:])):
            for following, count in self.followers.get(item, {}).items():
                scores[following] += count * self.settings.decay**age
        return scores
