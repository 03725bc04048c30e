"""Test data for the networks, and access to individual training steps."""

import numpy as np
from torch import nn

from nextclick_online_model.data.item_metadata import RETRIEVED_PATTERNS, ItemMetadata, PatternTable
from nextclick_online_model.data.sessions import Sessions
from nextclick_online_model.neural.networks.encoder import SessionEncoder
from nextclick_online_model.neural.training.plan import StepPlan
from nextclick_online_model.neural.training.trainer import Trainer
from nextclick_online_model.settings import ModelSettings

ITEMS, VALUES, WORDS = 300, 30, 40


class Gru(SessionEncoder):
    def __init__(self, dimensions, settings=None):
        super().__init__()
        self.dropout, self.gru = nn.Dropout(0.1), nn.GRU(dimensions, dimensions, batch_first=True)

    def forward(self, clicks):
        return clicks + self.gru(self.dropout(clicks))[0]


def create_full_metadata(attributes=2):
    """Return items with values and words. Each value forms a triangle pattern with its two successors."""
    rng = np.random.default_rng(0)
    nodes = np.full((VALUES, 4), -1, np.int32)
    nodes[:, :3] = (np.arange(VALUES)[:, None] + np.arange(3)) % VALUES
    adjacency = np.zeros((VALUES, 4, 4), bool)
    adjacency[:, :3, :3] = ~np.eye(3, dtype=bool)

    def find_nearest(values, offsets):
        return ((values[..., None] - np.arange(RETRIEVED_PATTERNS)) % VALUES).astype(np.int32)

    values = rng.integers(-1, VALUES, (ITEMS, attributes), np.int32)
    words = np.where(rng.random((ITEMS, 6)) < 0.7, VALUES + rng.integers(WORDS, size=(ITEMS, 6)), -1)
    patterns = PatternTable(nodes, adjacency, np.full(VALUES, 9, np.int32), 2, find_nearest)
    return ItemMetadata(values, VALUES + WORDS, patterns, words.astype(np.int32))


def generate_full_sessions(count, seed=0, max_length=70):
    """Return `count` mostly short sessions with repeats, event types and times."""
    rng = np.random.default_rng(seed)
    lengths = np.where(rng.random(count) < 0.05, max_length, rng.integers(1, 8, count))
    plain = Sessions.from_lists([(rng.integers(ITEMS) + rng.integers(6, size=n)) % ITEMS for n in lengths])
    types = rng.integers(3, size=len(plain.items), dtype=np.uint8)
    return Sessions(
        plain.items, plain.offsets, types, (10 ** rng.uniform(2, 6, len(types))).cumsum().astype(int)
    )


def create_trainer(architecture="cspm", **settings):
    small = {"name": "cspm", "dimensions": 16, "negatives": 64, "batch_targets": 128, "device": "cpu"}
    return Trainer(architecture, ModelSettings(**small | settings), 0)


def build_steps(trainer, sessions, metadata):
    """Return the plan and the steps of one unshuffled pass over `sessions`."""
    trainer.ensure_capacity(metadata)
    plan = StepPlan.from_windows(trainer.replay_buffer.add_sessions(sessions), trainer.settings.batch_targets)
    return plan, list(trainer.iter_steps(plan, metadata))
