"""Enumerates each session's graphlets: connected induced subgraphs on 2 to 4 attribute values.

Values are unique within a session graph, so a graphlet is identified by its values without an isomorphism test.
Only graphlets that contain a pattern are kept.
"""

from typing import NamedTuple

import numpy as np

from nextclick_miner.graphlets.shapes import BIT, MAX_NODES, SUBPATTERN_OFFSETS
from nextclick_miner.id_index import IdIndex
from nextclick_miner.kernels import kernel, small_kernel

# A hub of degree d has d³/6 graphlets, so a session graph is limited to its latest 100 distinct edges. This is
# exact up to 101 clicks, and for longer sessions with fewer edges.
MAX_SESSION_EDGES = 100
_MAX_VALUES = 2 * MAX_SESSION_EDGES
# The values of a larger order say nothing about each other, and their pairs would fill the log.
MAX_PAIRED_VALUES = 50
MASK = MAX_NODES
UNKNOWN = -2  # matches no row, where -1 would match the padding


class Graphlets(NamedTuple):
    labels: list[str]  # sorted, so that a pattern's slots are independent of arrival order
    keys: np.ndarray  # int32[G, 5]: four indices into labels (-1 pads), then the mask
    offsets: np.ndarray  # int64[S + 1]: each session's rows of keys, smaller graphlets first

    def slice_sessions(self, start: int, stop: int) -> Graphlets:
        offsets = self.offsets[start : stop + 1]
        return Graphlets(self.labels, self.keys[offsets[0] : offsets[-1]], offsets - offsets[0])

    def encode_keys(self, id_index: IdIndex, add_missing: bool = True) -> np.ndarray:
        """Return `keys` with indices from `id_index`. Unless `add_missing`, an unindexed value is UNKNOWN."""
        return reindex_keys(self.labels, self.keys, id_index, add_missing)


def find_graphlets(labels: list[str], codes: np.ndarray, offsets: np.ndarray) -> Graphlets:
    """Enumerate graphlets from `codes`: [clicks, walks] indices into `labels`, or -1.

    A session graph is the union of the session's walks.
    """
    codes = codes.astype(np.int32, copy=False)
    capacity = 2 * len(codes)
    key_offsets = np.zeros(len(offsets), np.int64)
    while True:
        keys = np.empty((capacity, MAX_NODES + 1), np.int32)
        found = _enumerate_graphlets(codes, offsets, np.full(len(labels), -1, np.int32), keys, key_offsets)
        if found <= capacity:
            return Graphlets(labels, keys[:found], key_offsets)
        capacity = found


def find_steps(labels: list[str], codes: np.ndarray, offsets: np.ndarray, loops: bool = False) -> Graphlets:
    """Return each session's distinct edges as one-edge graphlets. `loops` includes self-loops."""
    session_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))[:, None]
    low, high = np.minimum(codes[1:], codes[:-1]), np.maximum(codes[1:], codes[:-1])
    is_edge = (low >= 0) & (loops | (low != high)) & (session_indices[1:] == session_indices[:-1])
    base = max(len(labels), 1)
    edges = np.sort(((session_indices[1:] * base + low) * base + high)[is_edge])
    edges = edges[np.diff(edges, prepend=-1) > 0]
    keys = np.full((len(edges), MASK + 1), -1, np.int32)
    keys[:, 0], keys[:, 1], keys[:, MASK] = edges // base % base, edges % base, BIT[0, 1]
    return Graphlets(labels, keys, np.searchsorted(edges, np.arange(len(offsets)) * base**2))


def find_value_pairs(labels: list[str], codes: np.ndarray, offsets: np.ndarray) -> Graphlets:
    """Return all unordered pairs of each session's distinct values, as one-edge graphlets."""
    base, session_count = max(len(labels), 1), len(offsets) - 1
    session_indices = np.repeat(np.arange(session_count), np.diff(offsets))[:, None]
    sessions, values = np.divmod(np.unique((session_indices * base + codes)[codes >= 0]), base)
    value_counts = np.bincount(sessions, minlength=session_count)
    later_counts = value_counts.cumsum()[sessions] - np.arange(len(values)) - 1
    later_counts[value_counts[sessions] > MAX_PAIRED_VALUES] = 0
    firsts = np.arange(len(values)).repeat(later_counts)
    seconds = firsts + np.arange(len(firsts)) - np.searchsorted(firsts, firsts) + 1
    keys = np.full((len(firsts), MASK + 1), -1, np.int32)
    keys[:, 0], keys[:, 1], keys[:, MASK] = values[firsts], values[seconds], BIT[0, 1]
    return Graphlets(labels, keys, np.searchsorted(sessions[firsts], np.arange(session_count + 1)))


def reindex_keys(labels: list[str], keys: np.ndarray, id_index: IdIndex, add_missing: bool) -> np.ndarray:
    """Convert `keys` (int32[G, 5]) from indices into `labels` to indices from `id_index`."""
    codes = np.flatnonzero(count_value_references(keys, len(labels)))
    texts = list(map(labels.__getitem__, codes.tolist()))
    found = id_index.add_names(texts) if add_missing else id_index.find_indices(texts)
    indices = np.full(len(labels) + 1, -1, np.int32)
    indices[codes] = np.where(found < 0, UNKNOWN, found)
    return _map_nodes(keys, indices)


def decode_keys(id_index: IdIndex, keys: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Invert `reindex_keys`: return sorted labels and keys over them, independent of `id_index`'s order."""
    indices = sorted(
        np.flatnonzero(count_value_references(keys, len(id_index))).tolist(), key=id_index.names.__getitem__
    )
    codes = np.full(len(id_index) + 1, -1, np.int32)
    codes[indices] = np.arange(len(indices))
    return list(map(id_index.names.__getitem__, indices)), _map_nodes(keys, codes)


@kernel
def count_value_references(keys: np.ndarray, values: int) -> np.ndarray:
    """Return the number of `keys` that contain each value index."""
    reference_counts = np.zeros(values + 1, np.int64)
    for key in range(len(keys)):
        for slot in range(MAX_NODES):
            reference_counts[keys[key, slot]] += 1
    return reference_counts[:values]


@kernel
def _map_nodes(keys: np.ndarray, indices: np.ndarray) -> np.ndarray:
    translated = np.empty((len(keys), MASK + 1), np.int32)
    for key in range(len(keys)):
        for slot in range(MAX_NODES):
            translated[key, slot] = indices[keys[key, slot]]
        translated[key, MASK] = keys[key, MASK]
    return translated


@kernel
def _enumerate_graphlets(
    codes: np.ndarray,
    offsets: np.ndarray,
    node_by_code: np.ndarray,
    keys: np.ndarray,
    key_offsets: np.ndarray,
) -> int:
    """Fill `keys` up to its capacity, and return the total number of graphlets."""
    adjacency = np.zeros((_MAX_VALUES, _MAX_VALUES), np.bool_)
    values = np.empty(_MAX_VALUES, np.int32)
    frontier = np.empty(_MAX_VALUES, np.int32)
    members = np.empty(MAX_NODES, np.int32)
    found = key_offsets[0]
    for session in range(len(offsets) - 1):
        nodes, edges = _build_graph(
            codes[offsets[session] : offsets[session + 1]], node_by_code, values, adjacency
        )
        for size in range(2, min(nodes, edges, MAX_NODES) + 1):
            for root in range(nodes - size + 1):
                found = _enumerate_from_root(
                    root, size, nodes, adjacency, values, frontier, members, keys, found
                )
        key_offsets[session + 1] = found
        for node in range(nodes):
            node_by_code[values[node]] = -1
            for other in range(nodes):
                adjacency[node, other] = False
    return found


@small_kernel
def _build_graph(
    codes: np.ndarray, node_by_code: np.ndarray, values: np.ndarray, adjacency: np.ndarray
) -> tuple[int, int]:
    """Build one session's graph, latest click first. Return the node count and the edge count."""
    nodes = edges = 0
    for click in range(len(codes) - 1, 0, -1):
        for walk in range(codes.shape[1]):
            current, previous = codes[click, walk], codes[click - 1, walk]
            if current < 0 or previous < 0:
                continue
            for code in (current, previous):
                if node_by_code[code] < 0:
                    node_by_code[code], values[nodes] = nodes, code
                    nodes += 1
            first, second = node_by_code[current], node_by_code[previous]
            edges += not adjacency[first, second]
            adjacency[first, second] = adjacency[second, first] = True
            if edges == MAX_SESSION_EDGES:
                return nodes, edges
    return nodes, edges


@small_kernel
def _enumerate_from_root(
    root: int,
    size: int,
    nodes: int,
    adjacency: np.ndarray,
    values: np.ndarray,
    frontier: np.ndarray,
    members: np.ndarray,
    keys: np.ndarray,
    found: int,
) -> int:
    """Visit each connected set whose lowest node is `root` exactly once, using Wernicke's ESU algorithm.

    A set is extended by a later node of `frontier`. The new member adds only its exclusive neighbours.
    """
    members[0] = root
    first_end = _extend_frontier(members, 0, nodes, adjacency, frontier, 0)
    for second in range(first_end):
        members[1] = frontier[second]
        if size == 2:
            found = _emit_graphlet(members, size, adjacency, values, keys, found)
            continue
        second_end = _extend_frontier(members, 1, nodes, adjacency, frontier, first_end)
        for third in range(second + 1, second_end):
            members[2] = frontier[third]
            if size == 3:
                found = _emit_graphlet(members, size, adjacency, values, keys, found)
                continue
            for fourth in range(
                third + 1, _extend_frontier(members, 2, nodes, adjacency, frontier, second_end)
            ):
                members[3] = frontier[fourth]
                found = _emit_graphlet(members, size, adjacency, values, keys, found)
    return found


@small_kernel
def _extend_frontier(
    members: np.ndarray, last: int, nodes: int, adjacency: np.ndarray, frontier: np.ndarray, end: int
) -> int:
    for node in range(members[0] + 1, nodes):
        new = adjacency[members[last], node]
        for member in range(last):
            new &= not adjacency[members[member], node]
        if new:
            frontier[end] = node
            end += 1
    return end


@small_kernel
def _emit_graphlet(
    members: np.ndarray, size: int, adjacency: np.ndarray, values: np.ndarray, keys: np.ndarray, found: int
) -> int:
    slots = mask = 0  # two bits per member: its index in sorted order
    for member in range(size):
        slot = 0
        for other in range(size):
            slot += values[members[other]] < values[members[member]]
        slots |= slot << 2 * member
        for other in range(member + 1):
            mask |= BIT[slot, slots >> 2 * other & 3] * adjacency[members[member], members[other]]
    if SUBPATTERN_OFFSETS[mask] == SUBPATTERN_OFFSETS[mask + 1]:
        return found
    if found < len(keys):
        keys[found, 2] = keys[found, 3] = -1
        for member in range(size):
            keys[found, slots >> 2 * member & 3] = values[members[member]]
        keys[found, MASK] = mask
    return found + 1
