"""The base class of all networks: input embedding, output normalisation and the repeat term."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.random import Generator

from nextclick_online_model.arrays import StateDict
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.networks.batch import EVENT_CODES, REPEAT_FEATURE_ROWS, NetworkBatch
from nextclick_online_model.neural.networks.embeddings import EmbeddingLookup
from nextclick_online_model.neural.networks.layers import Layer, Linear, create_weight
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import TensorLike
from nextclick_online_model.settings import ModelSettings

_REPEAT_WIDTH = 16


class Network(Layer, ABC):
    """Encodes sessions as vectors. An item's logit is the dot product with its unit vector."""

    needs_layout = False

    def __init__(self, settings: ModelSettings, rng: Generator) -> None:
        self.settings = settings
        self.events = create_weight(np.zeros((EVENT_CODES, settings.dimensions)))
        self.repeat_facts = create_weight(rng.normal(0, 0.1, (REPEAT_FEATURE_ROWS, _REPEAT_WIDTH)))
        self.repeat_asking = Linear(settings.dimensions, _REPEAT_WIDTH, rng)
        self.repeat_asked = Linear(settings.dimensions, _REPEAT_WIDTH, rng)
        self.repeat_bonus = Linear(_REPEAT_WIDTH, 1, rng)

    def get_weight_arrays(self) -> StateDict:
        """Return the weights as numpy arrays. Valid only for a network that is not training."""
        return self.get_weights()

    def build_layout(
        self, ops: Ops, queries: Queries, metadata: ItemMetadata, mined: Sessions | None = None
    ) -> Any:
        """Return the inputs of `encode_clicks` that must be computed on the host. Overriding classes set
        `needs_layout`.

        In training, `mined` holds each session's clicks that were counted in `metadata.patterns`.
        """

    def create_training_context(self, rng: Generator) -> AbstractContextManager[None]:
        """Return the context manager that wraps each training pass."""
        return nullcontext()

    @abstractmethod
    def encode_clicks(
        self, ops: Ops, clicks: TensorLike, values: EmbeddingLookup, batch: NetworkBatch
    ) -> tuple[TensorLike, TensorLike]:
        """Map `clicks` [clicks, d] to query vectors [queries, d] and causal click states [clicks, d]."""

    def __call__(
        self,
        ops: Ops,
        clicks: TensorLike,
        values: EmbeddingLookup,
        batch: NetworkBatch,
        dropout: TensorLike = 1.0,
    ) -> tuple[TensorLike, TensorLike]:
        """Map item vectors `clicks` [clicks, d] to session vectors [queries, d] and history item logits [pairs].

        History items are scored without `dropout`: sharing the input's mask would inflate their logits in
        training only.
        """
        inputs = clicks * (dropout * self.settings.dimensions**0.5)
        if self.settings.event_context:
            inputs = inputs + ops.gather_rows(self.events, batch.events)
        pooled, states = self.encode_clicks(ops, inputs, values, batch)
        sessions = ops.normalize_rows(pooled, self.settings.scale)
        logits = ops.compute_pair_dots(batch.history, sessions, clicks)
        return sessions, logits + self._compute_repeat_term(
            ops, states, batch
        ) if self.settings.repeat_term else logits

    def _compute_repeat_term(self, ops: Ops, states: TensorLike, batch: NetworkBatch) -> TensorLike:
        embedding, bonus = self.repeat_facts, self.repeat_bonus
        query_terms = self.repeat_asking(ops, ops.gather_rows(states, batch.positions))
        query_terms = (
            query_terms
            + ops.gather_rows(embedding, batch.length_features)
            + ops.gather_rows(embedding, batch.repeat_features)
        )
        click_terms = self.repeat_asked(ops, states) + ops.gather_rows(embedding, batch.click_features)
        return (
            ops.apply_perceptron(batch.history, query_terms, click_terms, embedding, bonus.weight)
            + bonus.bias
        )
