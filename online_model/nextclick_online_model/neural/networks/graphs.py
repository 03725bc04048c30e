"""FAPAT's input graphs: the attribute graph of each session prefix, and its retrieved patterns."""

from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, compute_offsets
from nextclick_online_model.data.item_metadata import PatternTable
from nextclick_online_model.data.sessions import Queries
from nextclick_online_model.neural.networks.batch import ATTENTION_WINDOW
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import AttentionPairs, TensorLike

# OUT and IN are bit flags, so an edge traversed in both directions has the relation BOTH.
SELF_EDGE, OUT, IN, BOTH, LOOP, PATTERN_EDGE = range(6)
RELATIONS = 6


class GraphBatch(NamedTuple):
    """One graph per click and attribute (`shape`), followed by one per retrieved pattern.

    `distinct_edges` [3, edges] holds the centre and the neighbour, as indices into `values`, and their
    relation. `by_node` and `by_graph` group the same edges; their sources are neighbours and their codes are
    distinct edges. `edge_weights` weights each edge in its graph. `memory` pairs each click's graph with the
    graphs it attends to.
    """

    shape: tuple[int, ...]
    values: TensorLike
    distinct_edges: TensorLike
    by_node: AttentionPairs
    by_graph: AttentionPairs
    edge_weights: TensorLike
    memory: AttentionPairs


def build_graphs(ops: Ops, queries: Queries, patterns: PatternTable, retrieved: Array) -> GraphBatch:
    """Build the graphs of `queries`. `retrieved` [clicks * attributes, k] holds pattern rows, or -1."""
    node_counts, edges = build_session_edges(queries)
    graph_counts, edge_weights = node_counts, np.ones(len(edges), np.float32)
    if (found := retrieved >= 0).any():
        rows, indices = np.unique(retrieved[found], return_inverse=True)
        retrieved[found] = len(node_counts) + indices
        more_counts, more_edges, sizes = _build_pattern_edges(patterns, rows)
        # A pattern is the mean of its nodes (Eq. 4), so its edges are pooled in one operation.
        edge_counts = np.diff(compute_offsets(more_counts)[compute_offsets(sizes)])
        graph_counts = np.concatenate([node_counts, edge_counts])
        edge_weights = np.concatenate([edge_weights, np.repeat(1 / sizes, edge_counts)], dtype=np.float32)
        node_counts, edges = np.concatenate([node_counts, more_counts]), np.concatenate([edges, more_edges])

    unique_values, ends = np.unique(edges[:, :2], return_inverse=True)
    shape = (len(unique_values), len(unique_values), RELATIONS)
    distinct, codes = np.unique(np.ravel_multi_index((*ends.T, edges[:, 2]), shape), return_inverse=True)
    values, distinct_edges, edge_weights, nodes, graphs, neighbours, codes, *memory = ops.upload_arrays(
        unique_values.astype(np.int32),
        np.array(np.unravel_index(distinct, shape)),
        edge_weights,
        np.arange(len(node_counts)).repeat(node_counts),
        np.arange(len(graph_counts)).repeat(graph_counts),
        np.ascontiguousarray(ends[:, 1]),
        codes,
        *_build_memory_pairs(queries, retrieved),
    )
    return GraphBatch(
        queries.values.shape,
        values,
        distinct_edges,
        AttentionPairs(nodes, neighbours, codes, len(node_counts)),
        AttentionPairs(graphs, neighbours, codes, len(graph_counts)),
        edge_weights,
        AttentionPairs(memory[0], memory[1], memory[2], len(retrieved)),
    )


def _build_memory_pairs(queries: Queries, retrieved: Array) -> tuple[Array, Array, Array]:
    """Pair each (click, attribute) with that attribute's recent clicks and with its `retrieved` patterns."""
    attributes = queries.values.shape[1]
    earlier = np.arange(len(retrieved))[:, None] - np.arange(ATTENTION_WINDOW) * attributes
    earlier[earlier < queries.click_starts.repeat(attributes)[:, None] * attributes] = -1
    sources = np.concatenate([earlier, retrieved], axis=1)
    rows, codes = map(np.ascontiguousarray, (sources >= 0).nonzero())
    return rows, sources[rows, codes], codes


def build_session_edges(queries: Queries) -> tuple[Array, Array]:
    """Return the edges of each (click, attribute) value in the graph of the session prefix.

    The result is the edge counts [clicks * attributes] and the (value, neighbour, relation) rows [edges, 3].
    """
    starts = queries.click_starts
    max_edges = (np.arange(len(starts)) - starts + 1).sum() * queries.values.shape[1]
    return _build_session_edges(queries.values, starts, max_edges)


@allocating_kernel
def _build_session_edges(values: Array, starts: Array, max_edges: int) -> tuple[Array, Array]:
    counts, edges = np.empty(values.size, np.int64), np.empty((max_edges, 3), np.int64)
    size = 0
    for click in range(len(values)):
        for attribute in range(values.shape[1]):
            value, first = values[click, attribute], size
            edges[size, 0], edges[size, 1], edges[size, 2] = value, value, SELF_EDGE
            size += 1
            for step in range(starts[click], click):
                source, target = values[step, attribute], values[step + 1, attribute]
                if min(source, target) < 0 or (value != source and value != target):
                    continue
                if source == target:
                    edges[first, 2] = LOOP
                    continue
                neighbour, edge = source + target - value, first + 1
                while edge < size and edges[edge, 1] != neighbour:
                    edge += 1
                if edge == size:
                    edges[size, 0], edges[size, 1], edges[size, 2] = value, neighbour, 0
                    size += 1
                edges[edge, 2] |= OUT if value == source else IN
            counts[click * values.shape[1] + attribute] = size - first
    return counts, edges[:size]


def _build_pattern_edges(patterns: PatternTable, rows: Array) -> tuple[Array, Array, Array]:
    """Return the edge counts and edges of the patterns at `rows`, like `build_session_edges`, and their node
    counts.
    """
    nodes, adjacency = patterns.nodes[rows], patterns.adjacency[rows]
    present = nodes >= 0
    linked = (adjacency | np.eye(4, dtype=np.bool_)) & present[:, :, None]
    pattern, node, neighbour = linked.nonzero()
    relations = np.where(node == neighbour, adjacency[pattern, node, node] * LOOP, PATTERN_EDGE)
    edges = np.stack([nodes[pattern, node], nodes[pattern, neighbour], relations], axis=1)
    return linked.sum(2)[present], edges, present.sum(1)
