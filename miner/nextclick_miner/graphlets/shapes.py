"""Pattern representation: up to four sorted values, and a 10-bit mask of the edges between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Edges = list[tuple[str, str]]

MAX_NODES = 4
MIN_EDGES, MAX_EDGES = 3, 6
# Bit b of a mask stands for the edge PAIRS[b]. A pair of equal slots is a self-loop.
PAIRS = [(first, second) for first in range(MAX_NODES) for second in range(first, MAX_NODES)]
MASKS = np.arange(1 << len(PAIRS))
_BITS = (MASKS[:, None] >> np.arange(len(PAIRS)) & 1).astype(bool)
_FIRST, _SECOND = np.array(PAIRS).T

BIT = np.zeros((MAX_NODES, MAX_NODES), np.int32)
BIT[_FIRST, _SECOND] = BIT[_SECOND, _FIRST] = 1 << np.arange(len(PAIRS))
ADJACENCY = (MASKS[:, None, None] & BIT) != 0
EDGE_COUNT = _BITS.sum(axis=1)
_TOUCHED = ADJACENCY.any(axis=2)
NODE_COUNT = _TOUCHED.sum(axis=1)


def _compute_pattern_flags() -> np.ndarray:
    """Return bool[1024]: true for masks that are connected, cyclic, of valid size and on the leading slots."""
    reached = np.linalg.matrix_power(ADJACENCY + np.eye(MAX_NODES, dtype=int), MAX_NODES - 1)[:, 0] > 0
    connected = (reached == _TOUCHED).all(axis=1)
    leading = (np.equal(_TOUCHED, np.arange(MAX_NODES) < NODE_COUNT[:, None])).all(axis=1)
    # A connected graph has a cycle as soon as it has as many edges as nodes.
    return connected & leading & (np.maximum(NODE_COUNT, MIN_EDGES) <= EDGE_COUNT) & (EDGE_COUNT <= MAX_EDGES)


IS_PATTERN = _compute_pattern_flags()


def _compute_subpatterns() -> tuple[np.ndarray, np.ndarray]:
    patterns = MASKS[IS_PATTERN].astype(np.int16)
    inside = (MASKS.astype(np.int16)[:, None] & patterns) == patterns
    inside &= NODE_COUNT[:, None] == NODE_COUNT[patterns]
    return np.append(0, inside.sum(axis=1).cumsum()), patterns[inside.nonzero()[1]]


# SUBPATTERNS[SUBPATTERN_OFFSETS[m] : SUBPATTERN_OFFSETS[m + 1]] are the patterns contained in mask m that span all
# its nodes. Each follows the patterns that it contains.
SUBPATTERN_OFFSETS, SUBPATTERNS = _compute_subpatterns()
MAX_SUBPATTERNS = int(np.diff(SUBPATTERN_OFFSETS).max())

# Each mask with its unused slots removed: the packed mask, and its original slots, padded with 4.
_NEW_SLOT = np.maximum(_TOUCHED.cumsum(axis=1) - 1, 0)
PACKED_MASK = (_BITS * BIT[_NEW_SLOT[:, _FIRST], _NEW_SLOT[:, _SECOND]]).sum(axis=1)
_TOUCHED_FIRST = np.argsort(~_TOUCHED, axis=1, kind="stable")
PACKED_SLOTS = np.where(np.arange(MAX_NODES) < NODE_COUNT[:, None], _TOUCHED_FIRST, MAX_NODES)

_PAIRS_BY_MASK = [[pair for bit, pair in enumerate(PAIRS) if mask >> bit & 1] for mask in range(len(MASKS))]


def decode_edges(labels: Sequence[str], nodes: Sequence[int], mask: int) -> Edges:
    return [(labels[nodes[first]], labels[nodes[second]]) for first, second in _PAIRS_BY_MASK[mask]]


def format_pattern(edges: Edges) -> str:
    """Format `edges` as `boots ↔ socks, socks ↻`, where ↻ is a self-loop: two consecutive clicks on one value."""
    return ", ".join(f"{first} ↻" if first == second else f"{first} ↔ {second}" for first, second in edges)


class Pattern(NamedTuple):
    edges: Edges
    support: int
    compact: bool


class PatternTable(NamedTuple):
    """Patterns as column arrays, with one row per pattern."""

    labels: list[str]
    nodes: np.ndarray  # int32[P, 4], indices into labels; -1 pads
    masks: np.ndarray  # int32[P]
    supports: np.ndarray  # int32[P]
    compact: np.ndarray  # bool[P]

    @property
    def adjacency(self) -> np.ndarray:
        """bool[P, 4, 4], symmetric, with self-loops on the diagonal."""
        return ADJACENCY[self.masks]

    def get_edges(self, row: int) -> Edges:
        return decode_edges(self.labels, self.nodes[row].tolist(), self.masks[row])

    def concatenate_table(self, other: PatternTable) -> PatternTable:
        """Return a table with these rows followed by those of `other`."""
        labels = sorted({*self.labels, *other.labels})
        code_of = {label: code for code, label in enumerate(labels)}
        nodes = [
            np.array([*map(code_of.get, part.labels), -1], np.int32)[part.nodes] for part in (self, other)
        ]
        columns = (np.concatenate(pair) for pair in zip(self[2:], other[2:], strict=True))
        return PatternTable(labels, np.concatenate(nodes), *columns)


_NONE = np.zeros(0, np.int32)
NO_PATTERNS = PatternTable([], _NONE.reshape(0, MAX_NODES), _NONE, _NONE, _NONE.astype(bool))
