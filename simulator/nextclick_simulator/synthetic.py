"""A seeded click generator with known patterns, which provides ground truth for tests.

Most sessions follow a *route* of three or four categories, which forms a cycle in their category graph. The
others stay in one category. The next item is a companion of the previous item, the item from one cycle earlier,
or a bestseller of the category, so that it is predictable.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nextclick_streams.events import CatalogEntry, Click, Session

IntArray = NDArray[np.int64]

ROUTES = (
    ("trainers", "socks", "shorts"),
    ("laptops", "monitors", "keyboards", "desks"),
    ("coffee", "grinders", "mugs"),
    ("dresses", "handbags", "sandals"),
    ("phones", "chargers", "headphones"),
    ("cameras", "lenses", "tripods", "backpacks"),
    ("pans", "knives", "cookbooks"),
    ("desks", "lamps", "chairs"),
)
# No default route contains these, so a drift injected on them is a new pattern.
SPARE_CATEGORIES = (
    "tents",
    "stoves",
    "lanterns",
    "coats",
    "scarves",
    "gloves",
    "swimwear",
    "sunhats",
    "towels",
)
CATEGORIES = (*dict.fromkeys(name for route in ROUTES for name in route), *SPARE_CATEGORIES)
BRANDS = ("Alder", "Birch", "Cedar", "Elm", "Fir", "Hazel", "Larch", "Maple", "Oak", "Pine", "Rowan", "Yew")

BROWSING_FRACTION = 0.3
NOISE_PROBABILITY = 0.05
REPEAT_PROBABILITY = 0.3
COMPANION_PROBABILITY = 0.6
MAX_SESSION_LENGTH = 30
BLOCK_SESSIONS = 5_000  # sessions generated at once


@dataclass(frozen=True)
class Drift:
    """The fraction of sessions that follow `route` changes from `before` to `after` at session index `at`."""

    at: int
    route: tuple[str, ...]
    before: float = 0.0
    after: float = 0.03


@dataclass(frozen=True)
class TasteShift:
    """Item popularity and companions change at session index `at`. Category patterns are unchanged."""

    at: int


class Shop:
    """A deterministic click generator. The sessions of a shorter run are a prefix of those of a longer run."""

    def __init__(
        self,
        items: int = 2_000,
        seed: int = 0,
        drifts: Sequence[Drift | TasteShift] = (),
        *,
        sessions_per_day: int = 2_000,
        start: int = 1_704_067_200_000,
    ) -> None:
        self.seed, self.start = seed, start
        self.sessions_per_day = sessions_per_day
        self.drifts = [drift for drift in drifts if isinstance(drift, Drift)]
        self.shift_indices = sorted(drift.at for drift in drifts if isinstance(drift, TasteShift))
        injected = [drift.route for drift in self.drifts]
        self.categories = list(dict.fromkeys([*CATEGORIES, *(name for route in injected for name in route)]))
        if items < len(self.categories):
            raise ValueError(f"A shop needs an item in each of its {len(self.categories)} categories.")
        if sum(max(drift.before, drift.after) for drift in self.drifts) > 1:
            raise ValueError("The session fractions of `drifts` sum to more than 1.")
        self.items = items
        # Item n is in category n % categories, in slot n // categories.
        self._slots = np.bincount(np.arange(items) % len(self.categories))
        routes = [*injected, *ROUTES, *((name,) for name in self.categories)]
        self._route_lengths = np.array([len(route) for route in routes])
        self._route_categories = np.zeros((len(routes), self._route_lengths.max()), np.int64)
        for row, route in enumerate(routes):
            self._route_categories[row, : len(route)] = [self.categories.index(name) for name in route]

    def format_item_id(self, index: int) -> str:
        slot, category = divmod(index, len(self.categories))
        return f"{self.categories[category]}-{slot + 1}"

    def get_start_time(self, session: int) -> int:
        """Return the start timestamp of the session with index `session`."""
        return self.start + session * 86_400_000 // self.sessions_per_day

    def entries(self) -> list[CatalogEntry]:
        categories = len(self.categories)
        brands = np.random.default_rng([self.seed, 0]).integers(len(BRANDS), size=self.items).tolist()
        return [
            CatalogEntry(
                self.format_item_id(n), {"category": self.categories[n % categories], "brand": BRANDS[brand]}
            )
            for n, brand in enumerate(brands)
        ]

    def generate_sessions(self, count: int) -> Iterator[list[Session]]:
        """Yield batches of complete sessions by start time, for stages that need no sessionizer."""
        for session_indices, items, times in self._generate_blocks(count):
            names, timestamps = [self.format_item_id(item) for item in items.tolist()], times.tolist()
            distinct, starts = np.unique(session_indices, return_index=True)
            bounds = [*starts.tolist(), len(names)]
            yield [
                Session(f"s{n}", f"v{n}", names[first:end], timestamps[first], timestamps[end - 1])
                for n, first, end in zip(distinct.tolist(), bounds, bounds[1:], strict=False)
            ]

    def clicks(self, sessions: int) -> Iterator[list[Click]]:
        """Yield batches of clicks in time order. Session n is the only session of visitor `v<n>`."""
        pending = np.empty((3, 0), np.int64)
        for block in self._generate_blocks(sessions):
            following = int(block[0, -1]) + 1
            pending = np.hstack([pending, block])
            pending = pending[:, np.argsort(pending[2], kind="stable")]
            last = following == sessions
            due = (
                pending.shape[1] if last else int(np.searchsorted(pending[2], self.get_start_time(following)))
            )
            yield [
                Click(self.format_item_id(item), time, f"v{index}")
                for index, item, time in zip(*pending[:, :due].tolist(), strict=True)
            ]
            pending = pending[:, due:]

    def _generate_blocks(self, sessions: int) -> Iterator[IntArray]:
        """Yield [3, clicks] arrays of session index, item index and timestamp, grouped by session."""
        for first in range(0, sessions, BLOCK_SESSIONS):
            random = np.random.default_rng([self.seed, 1, first])
            session_indices = np.arange(first, first + BLOCK_SESSIONS)
            routes = self._choose_routes(session_indices, random)
            route_lengths = self._route_lengths[routes]
            lengths = np.minimum(route_lengths + random.geometric(0.4, BLOCK_SESSIONS), MAX_SESSION_LENGTH)
            items = self._sample_items(session_indices, routes, int(lengths.max()), random)
            pauses = random.integers(10_000, 90_000, items.shape)
            starts = self.start + session_indices * 86_400_000 // self.sessions_per_day
            times = starts[:, None] + pauses.cumsum(1) - pauses[:, :1]
            kept = (np.arange(items.shape[1]) < lengths[:, None]) & (session_indices < sessions)[:, None]
            yield np.stack([session_indices[kept.nonzero()[0]], items[kept], times[kept]])

    def _choose_routes(self, session_indices: IntArray, random: np.random.Generator) -> IntArray:
        weights = 1 / np.arange(2, len(ROUTES) + 2)
        categories = len(self.categories)
        probabilities = [
            *(1 - BROWSING_FRACTION) * weights / weights.sum(),
            *[BROWSING_FRACTION / categories] * categories,
        ]
        routes = len(self.drifts) + random.choice(len(probabilities), len(session_indices), p=probabilities)
        draws, lower_bound = random.random(len(session_indices)), 0.0
        for row, drift in enumerate(self.drifts):
            fraction = np.where(session_indices < drift.at, drift.before, drift.after)
            routes[(lower_bound <= draws) & (draws < lower_bound + fraction)] = row
            lower_bound += max(drift.before, drift.after)
        return routes

    def _sample_items(
        self, session_indices: IntArray, routes: IntArray, steps: int, random: np.random.Generator
    ) -> IntArray:
        """Return [sessions, steps] item indices."""
        count, categories = len(session_indices), len(self.categories)
        rows, route_lengths = np.arange(count), self._route_lengths[routes]
        entry = random.integers(route_lengths)
        shift_count = np.searchsorted(self.shift_indices, session_indices, side="right")
        items = np.zeros((count, steps), np.int64)
        for step in range(steps):
            # Injected routes get no noise, so that their fraction of sessions is as specified.
            is_noise = (random.random(count) < NOISE_PROBABILITY) & (routes >= len(self.drifts))
            category = np.where(
                is_noise,
                random.integers(categories, size=count),
                self._route_categories[routes, (entry + step) % route_lengths],
            )
            slots = self._slots[category]
            slot = ((slots + 1) ** random.random(count)).astype(np.int64) - 1  # Zipf's law
            if step:
                companion = items[:, step - 1] * 2_654_435_761 // 4_096 + random.geometric(0.6, count)
                slot = np.where(random.random(count) < COMPANION_PROBABILITY, companion, slot)
            items[:, step] = (
                slot + shift_count * (slots * 0.382 + 1).astype(np.int64)
            ) % slots * categories + category
            back = step - np.maximum(route_lengths, 2)
            earlier = items[rows, np.maximum(back, 0)]
            repeats = (
                (back >= 0) & (earlier % categories == category) & (random.random(count) < REPEAT_PROBABILITY)
            )
            items[repeats, step] = earlier[repeats]
        return items
