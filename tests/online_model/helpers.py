"""Synthetic catalogues and sessions with known next items."""

import numpy as np

from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.registry import create_model
from nextclick_online_model.settings import ModelSettings


def create_test_model(name, seed=0, **settings):
    small = {"dimensions": 32, "negatives": 256, "batch_targets": 128, "device": "cpu"}
    return create_model(ModelSettings(name=name, **small | settings), seed)


def create_metadata(items, values=10):
    return ItemMetadata((np.arange(items, dtype=np.int32) % values)[:, None].copy(), values)


def generate_sequential_sessions(count, items, seed=0):
    """Return `count` sessions of consecutive item indices, modulo `items`."""
    rng = np.random.default_rng(seed)
    starts, lengths = rng.integers(items, size=count), rng.integers(2, 7, size=count)
    return Sessions.from_lists(
        [(start + np.arange(n)) % items for start, n in zip(starts, lengths, strict=True)]
    )


def train_model(model, sessions, metadata, targets=300):
    for batch in sessions.iter_batches(targets):
        model.learn_sessions(batch, metadata)
    model.flush_updates(metadata)
    return model


def rank_sessions(model, metadata, sessions, k=10, allowed_mask=None):
    query_arrays = Sessions.from_lists(sessions)
    known = (query_arrays.items < metadata.item_count)[:, None]
    values = np.where(known, metadata.item_values.take(query_arrays.items, axis=0, mode="clip"), np.int32(-1))
    allowed_mask = np.ones(metadata.item_count, bool) if allowed_mask is None else allowed_mask
    return model.rank_items(
        Queries(query_arrays, values, query_arrays.offsets[1:] - 1), metadata, k, allowed_mask
    )
