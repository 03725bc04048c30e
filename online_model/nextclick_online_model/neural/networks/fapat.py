"""FAPAT, the frequent attribute pattern augmented transformer. Equation numbers refer to its paper."""

import numpy as np
from numpy.random import Generator

from nextclick_online_model.data.item_metadata import RETRIEVED_PATTERNS, ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.networks.base import Network
from nextclick_online_model.neural.networks.batch import ATTENTION_WINDOW, NetworkBatch
from nextclick_online_model.neural.networks.embeddings import EmbeddingLookup
from nextclick_online_model.neural.networks.graphs import RELATIONS, GraphBatch, build_graphs
from nextclick_online_model.neural.networks.layers import (
    FeedForward,
    Layer,
    LayerNorm,
    Linear,
    create_recency_bias,
    create_weight,
)
from nextclick_online_model.neural.networks.retrieval import retrieve_patterns
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import AttentionPairs, TensorLike
from nextclick_online_model.settings import CONTEXT, MAX_ATTRIBUTES, ModelSettings

_KEY_WIDTH = 16
_READOUT_WIDTH = 32


class AttentionHead(Layer):
    """Attention head with a learned relative position bias. Every row also attends to a CLS token."""

    def __init__(self, width: int, codes: int, rng: Generator) -> None:
        self.query = Linear(width, _KEY_WIDTH, rng)
        self.key = Linear(width, _KEY_WIDTH, rng)
        self.output = Linear(width, width, rng, small=True)
        self.bias = create_weight(np.zeros(codes))
        self.cls_key = create_weight(np.zeros(_KEY_WIDTH))
        self.cls_value = create_weight(np.zeros(width))

    def __call__(self, ops: Ops, sources: TensorLike, pairs: AttentionPairs) -> TensorLike:
        queries = self.query(ops, sources[: pairs.row_count]) / _KEY_WIDTH**0.5
        weights = ops.apply_exp(
            ops.compute_pair_dots(pairs, queries, self.key(ops, sources))
            + ops.gather_rows(self.bias, pairs.codes)
        )
        cls_weights = ops.apply_exp((queries * self.cls_key).sum(1))
        pooled = ops.pool_sources(pairs, weights, sources) + cls_weights[:, None] * self.cls_value
        return self.output(ops, pooled / (ops.sum_by_row(pairs, weights) + cls_weights)[:, None])


class Attention(Layer):
    def __init__(self, width: int, heads: int, codes: int, rng: Generator) -> None:
        self.norm = LayerNorm(width)
        self.heads = [AttentionHead(width, codes, rng) for _ in range(heads)]

    def __call__(self, ops: Ops, sources: TensorLike, pairs: AttentionPairs) -> TensorLike:
        """Map `sources` [sources, d] to [rows, d]. The rows are the first `pairs.row_count` sources."""
        sources = self.norm(ops, sources)
        first, *others = (head(ops, sources, pairs) for head in self.heads)
        return sum(others, first)


class AttributeMemory(Layer):
    """Computes the attribute term [clicks, d] that is added to the click states (Eq. 2 to 6)."""

    def __init__(self, settings: ModelSettings, rng: Generator) -> None:
        width = settings.dimensions
        self.settings = settings
        self.relations = create_weight(np.zeros((RELATIONS, width)))
        self.attention = Attention(width, 1, ATTENTION_WINDOW + RETRIEVED_PATTERNS, rng)
        self.gate_weights = create_weight(np.zeros((MAX_ATTRIBUTES, width, width)))
        self.gate_biases = create_weight(np.zeros((MAX_ATTRIBUTES, 1, width)))
        self.share = create_weight(np.full((MAX_ATTRIBUTES, 1), 0.05))

    def __call__(self, ops: Ops, values: EmbeddingLookup, graphs: GraphBatch) -> TensorLike:
        clicks, attributes = graphs.shape
        encoded = self._attend_over_graphs(ops, values, graphs)
        native = encoded[: clicks * attributes].reshape(clicks, attributes, -1)
        attended = self.attention(ops, encoded, graphs.memory).reshape(native.shape)
        if attributes > 1:
            gates = ops.apply_exp(
                native.swapaxes(0, 1) @ self.gate_weights[:attributes] + self.gate_biases[:attributes]
            )
            attended = attended * (gates / gates.sum(0)).swapaxes(0, 1)
        return (attended + native * self.share[:attributes]).sum(1)

    def _attend_over_graphs(self, ops: Ops, values: EmbeddingLookup, graphs: GraphBatch) -> TensorLike:
        """Apply relational graph attention (Eq. 2, 3), returning [graphs, d]. Each distinct edge is scored once."""
        vectors = ops.normalize_rows(values(graphs.values), self.settings.dimensions**0.5)
        centre, neighbour, relation = graphs.distinct_edges
        products = ops.gather_rows(vectors, centre) * ops.gather_rows(vectors, neighbour)
        scores = (products * ops.gather_rows(self.relations, relation)).sum(1)
        leaky_scores = 0.2 * scores + 0.8 * ops.apply_relu(scores)
        weights = ops.compute_softmax(graphs.by_node, ops.gather_rows(leaky_scores, graphs.by_node.codes))
        return ops.pool_sources(graphs.by_graph, weights * graphs.edge_weights, vectors)


class Readout(Layer):
    """Soft attention from the MASK token over the clicks, with reversed positions (Eq. 8, 9)."""

    def __init__(self, width: int, rng: Generator) -> None:
        self.click = Linear(width, _READOUT_WIDTH, rng)
        self.mask = Linear(width, _READOUT_WIDTH, rng)
        self.reversed_positions = create_weight(rng.normal(0, 0.1, (CONTEXT, _READOUT_WIDTH)))
        self.mix = Linear(_READOUT_WIDTH, _READOUT_WIDTH, rng)
        self.weigh = Linear(_READOUT_WIDTH, 1, rng)
        self.recency = create_recency_bias(CONTEXT)

    def __call__(self, ops: Ops, states: TensorLike, batch: NetworkBatch) -> TensorLike:
        history = batch.history
        positioned = ops.gather_rows(self.click(ops, states), history.sources)
        positioned = ops.apply_tanh(positioned + ops.gather_rows(self.reversed_positions, history.codes))
        mask = ops.gather_rows(
            ops.apply_tanh(self.mask(ops, ops.gather_rows(states, batch.positions))), history.rows
        )
        logits = self.weigh(ops, ops.apply_sigmoid(self.mix(ops, positioned) + mask))[:, 0]
        return ops.pool_sources(
            history,
            ops.compute_softmax(history, logits + ops.gather_rows(self.recency, history.codes)),
            states,
        )


class Fapat(Network):
    needs_layout = True

    def __init__(self, settings: ModelSettings, rng: Generator) -> None:
        super().__init__(settings, rng)
        self.memory = AttributeMemory(settings, rng)
        self.attention = Attention(settings.dimensions, 2, ATTENTION_WINDOW, rng)
        self.feed_forward = FeedForward(settings.dimensions, rng)
        self.readout = Readout(settings.dimensions, rng)

    def build_layout(
        self, ops: Ops, queries: Queries, metadata: ItemMetadata, mined: Sessions | None = None
    ) -> GraphBatch | None:
        if not (self.settings.graph_attention and queries.values.size):
            return None
        retrieved = np.empty((queries.values.size, 0), np.int64)
        if self.settings.patterns and len(metadata.patterns.nodes):
            retrieved = retrieve_patterns(metadata, queries, mined).reshape(queries.values.size, -1)
        return build_graphs(ops, queries, metadata.patterns, retrieved)

    def encode_clicks(
        self, ops: Ops, clicks: TensorLike, values: EmbeddingLookup, batch: NetworkBatch
    ) -> tuple[TensorLike, TensorLike]:
        states = clicks
        if batch.layout:
            states = states + self.memory(ops, values, batch.layout)
        states = states + self.attention(ops, states, batch.local_pairs)
        states = states + self.feed_forward(ops, states)
        if self.settings.readout:
            return self.readout(ops, states, batch), states
        return ops.gather_rows(states, batch.positions), states
