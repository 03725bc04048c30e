"""A log of the items, or one attribute's values, viewed in the recent sessions."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from nextclick_miner.arrays import grow_array
from nextclick_miner.id_index import IdIndex
from nextclick_miner.storage.blocks import AttributeColumn
from nextclick_miner.storage.serialization import downcast_integers

_MAX_VIEWS = 500_000


class ViewsState(Struct):
    floor: int
    labels: list[str]
    per_session: np.ndarray
    numbers: np.ndarray


class ViewLog:
    """Stores one row per view, or one per value of a multi-valued view."""

    def __init__(self, floor: int) -> None:
        self.floor = floor  # index of the first logged session
        self.labels = IdIndex()
        # Columns: the session index relative to `floor`, and the label index.
        self._rows = np.zeros((0, 2), np.int32)
        self._used = 0

    def add_column(self, column: AttributeColumn, sessions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log `column` with each click's index in `sessions`. Return each new row's click and label index."""
        codes, distinct = column.codes, column.get_distinct_mask()
        present = np.flatnonzero(np.bincount(codes[distinct]))
        index_by_code = np.zeros(len(column.labels), np.int32)
        index_by_code[present] = self.labels.add_names(list(map(column.labels.__getitem__, present.tolist())))
        clicks, label_indices = distinct.nonzero()[0], index_by_code[codes[distinct]]
        self._append_rows(sessions[clicks], label_indices)
        return clicks, label_indices

    def add_labels(self, labels: Sequence[str], sessions: np.ndarray) -> None:
        self._append_rows(sessions, self.labels.add_names(labels))

    def count_views(self, start: int, stop: int, only: np.ndarray | None = None) -> np.ndarray:
        """Return each label's view count in sessions [`start`, `stop`), restricted to `only` if given."""
        rows = self._rows[: self._used]
        rows = rows[slice(*np.searchsorted(rows[:, 0], [start - self.floor, stop - self.floor]))]
        if only is not None:
            rows = rows[np.isin(rows[:, 0], only - self.floor)]
        return np.bincount(rows[:, 1], minlength=len(self.labels))

    def find_occurrences(self, label: str) -> np.ndarray:
        """Return the ascending indices of the sessions that viewed `label`."""
        rows = self._rows[: self._used]
        return self.floor + np.unique(rows[rows[:, 1] == self.labels.indices.get(label, -1), 0]).astype(
            np.int64
        )

    def trim_sessions(self, floor: int, also_keep: Sequence[str] = ()) -> bool:
        """Drop the sessions before `floor` and release unused labels. Return whether `self.floor` advanced."""
        rows = self._rows[: self._used]
        if len(rows) > _MAX_VIEWS:
            floor = max(floor, self.floor + int(rows[-_MAX_VIEWS * 7 // 8, 0]) + 1)
        if floor <= self.floor:
            return False
        self._rows = rows[rows[:, 0] >= floor - self.floor]
        self._rows[:, 0] -= floor - self.floor
        self.floor, self._used = floor, len(self._rows)
        self.labels.retain_indices(self._rows[:, 1], self.labels.find_indices(also_keep))
        return True

    def rename_labels(self, renames: Mapping[str, str]) -> tuple[np.ndarray, np.ndarray]:
        """Apply `renames`, and return the old and the new label indices."""
        old, new = self.labels.add_names(list(renames)), self.labels.add_names(list(renames.values()))
        label_indices = np.arange(len(self.labels))
        label_indices[old] = new
        self._rows[: self._used, 1] = label_indices[self._rows[: self._used, 1]]
        self.labels.release_indices(old)
        return old, new

    def get_state_dict(self) -> ViewsState:
        sessions, label_indices = self._rows[: self._used].T
        return ViewsState(
            self.floor,
            self.labels.names,
            downcast_integers(np.bincount(sessions)),
            downcast_integers(label_indices),
        )

    def load_state_dict(self, state: ViewsState) -> None:
        self.floor, self.labels, self._used = state.floor, IdIndex(state.labels), len(state.numbers)
        sessions = np.repeat(np.arange(len(state.per_session)), state.per_session)
        self._rows = np.column_stack([sessions, state.numbers]).astype(np.int32)

    def _append_rows(self, sessions: np.ndarray, label_indices: np.ndarray) -> None:
        start, self._used = self._used, self._used + len(label_indices)
        if self._used > len(self._rows):
            self._rows = grow_array(self._rows, self._used * 3 // 2)
        self._rows[start : self._used, 0], self._rows[start : self._used, 1] = (
            sessions - self.floor,
            label_indices,
        )
