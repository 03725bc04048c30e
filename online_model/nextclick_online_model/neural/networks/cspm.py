"""CSPM, the contrastive session pattern mixer. Its contrastive loss is in training/contrastive_loss.py."""

import numpy as np
from numpy.random import Generator

from nextclick_online_model.neural.networks.base import Network
from nextclick_online_model.neural.networks.batch import ATTENTION_WINDOW, NetworkBatch
from nextclick_online_model.neural.networks.embeddings import EmbeddingLookup
from nextclick_online_model.neural.networks.layers import (
    FeedForward,
    Layer,
    LayerNorm,
    Linear,
    create_recency_bias,
    create_weight,
)
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import AttentionPairs, TensorLike
from nextclick_online_model.settings import CONTEXT, ModelSettings


class TemporalMixer(Layer):
    """Causal depthwise convolution over the last ATTENTION_WINDOW clicks: [clicks, d] -> [clicks, d]."""

    def __init__(self, width: int, rng: Generator) -> None:
        self.norm = LayerNorm(width)
        self.by_distance = create_weight(
            np.ones((ATTENTION_WINDOW, width)) / np.arange(1, ATTENTION_WINDOW + 1)[:, None]
        )
        self.output = Linear(width, width, rng, small=True)

    def __call__(self, ops: Ops, states: TensorLike, local_pairs: AttentionPairs) -> TensorLike:
        mixed = ops.convolve_sources(local_pairs, self.by_distance, self.norm(ops, states))
        return self.output(ops, ops.apply_silu(mixed))


class Cspm(Network):
    def __init__(self, settings: ModelSettings, rng: Generator) -> None:
        super().__init__(settings, rng)
        width = settings.dimensions
        self.temporal = TemporalMixer(width, rng)
        self.features = FeedForward(width, rng)
        self.pooling_query = Linear(width, width, rng, small=True)
        self.pooling_bias = create_recency_bias(CONTEXT)

    def encode_clicks(
        self, ops: Ops, clicks: TensorLike, values: EmbeddingLookup, batch: NetworkBatch
    ) -> tuple[TensorLike, TensorLike]:
        states, history = clicks, batch.history
        if self.settings.temporal_mixer:
            states = states + self.temporal(ops, states, batch.local_pairs)
        if self.settings.feature_mixer:
            states = states + self.features(ops, states)
        query = self.pooling_query(ops, ops.gather_rows(states, batch.positions))
        logits = ops.compute_pair_dots(history, query, states) / self.settings.dimensions**0.5
        logits = logits + ops.gather_rows(self.pooling_bias, history.codes)
        return ops.pool_sources(history, ops.compute_softmax(history, logits), states), states
