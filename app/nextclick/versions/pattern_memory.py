"""The miner's compact patterns, encoded with vocabulary indices for the models."""

from itertools import pairwise
from typing import Any

import numpy as np

from nextclick.versions.features import build_value_names
from nextclick.versions.vocabulary import Vocabulary
from nextclick_miner.graphlets.index import PatternIndex
from nextclick_miner.storage.snapshot import PatternSource
from nextclick_online_model.arrays import Array, StateDict, compute_offsets
from nextclick_online_model.data.item_metadata import NO_PATTERNS, RETRIEVED_PATTERNS, PatternTable
from nextclick_online_model.data.sessions import Queries


class PatternMemory:
    """An immutable snapshot, so a training thread can read it while the miner updates."""

    def __init__(self, state: StateDict) -> None:
        self.state = state
        nodes, supports = state["nodes"], state["supports"]
        self._indexes = [
            PatternIndex(nodes[start:end], supports[start:end], start)
            for start, end in pairwise(state["starts"].tolist())
        ]
        self.patterns = PatternTable(
            nodes, state["adjacency"], supports, int(state["min_support"][0]), self._find_nearest_patterns
        )

    @classmethod
    def from_miner(cls, miner: PatternSource | None, vocabulary: Vocabulary) -> PatternMemory:
        parts = [(NO_PATTERNS.nodes, NO_PATTERNS.adjacency, NO_PATTERNS.supports)]
        for attribute in vocabulary.attributes.names if miner else ():
            table = miner.get_compact_patterns(attribute)  # type: ignore[union-attr]
            used = np.unique(table.nodes[table.nodes >= 0])
            value_indices = np.full(len(table.labels) + 1, -1, np.int32)
            value_indices[used] = vocabulary.values.add_names(
                build_value_names(attribute, map(table.labels.__getitem__, used.tolist()))
            )
            parts.append((value_indices[table.nodes], table.adjacency, table.supports.astype(np.int32)))
        state = dict(
            zip(
                ("nodes", "adjacency", "supports"), map(np.concatenate, zip(*parts, strict=True)), strict=True
            )
        )
        state["starts"] = compute_offsets(np.array([len(part[0]) for part in parts[1:]], np.int64))
        state["min_support"] = np.array([miner.min_support if miner else NO_PATTERNS.min_support])
        return cls(state)

    def __len__(self) -> int:
        return len(self.patterns.nodes)

    def get_matched_patterns(self, queries: Queries, vocabulary: Vocabulary) -> list[dict[str, Any]]:
        """Return the patterns retrieved for the last click of `queries`, with value labels as nodes."""
        patterns, matched = self.patterns, []
        for attribute, rows in zip(
            vocabulary.attributes.names, patterns.retrieve_patterns(queries)[-1], strict=True
        ):
            for row in rows[rows >= 0]:
                labels = [vocabulary.values.names[node][len(attribute) + 1 :] for node in patterns.nodes[row]]
                links = np.argwhere(np.triu(patterns.adjacency[row]))
                edges = sorted(sorted((labels[source], labels[target])) for source, target in links)
                matched.append(
                    {"attribute": attribute, "edges": edges, "support": int(patterns.supports[row])}
                )
        return matched

    def _find_nearest_patterns(self, values: Array, offsets: Array) -> Array:
        nearest = np.empty((*values.shape, RETRIEVED_PATTERNS), np.int32)
        for column in range(values.shape[1]):
            if column < len(self._indexes):
                nearest[:, column] = self._indexes[column].find_nearest(
                    values[:, column], offsets, RETRIEVED_PATTERNS
                )
            else:
                nearest[:, column] = -1
        return nearest
