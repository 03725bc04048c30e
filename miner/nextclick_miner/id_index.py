"""Dense, reusable indices for strings such as item ids and attribute values."""

from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np


class IdIndex:
    """A bidirectional mapping of names and indices. A released index has the name "" until it is reused."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = list(names)
        self.indices = {name: index for index, name in enumerate(self.names) if name}
        self._free_indices = [index for index, name in enumerate(self.names) if not name]

    def __len__(self) -> int:
        """Return the highest index plus one. `len(indices)` is the number in use."""
        return len(self.names)

    def find_indices(self, names: Sequence[str]) -> np.ndarray:
        """Return the int32 index of each of `names`, or -1 if it has none."""
        return np.fromiter(map(self.indices.get, names, repeat(-1)), np.int32, len(names))

    def add_names(self, names: Sequence[str]) -> np.ndarray:
        indices = self.find_indices(names)
        for position in np.flatnonzero(indices < 0).tolist():
            name = names[position]
            if name not in self.indices:
                if not self._free_indices:
                    self._free_indices.append(len(self.names))
                    self.names.append("")
                self.indices[name] = index = self._free_indices.pop()
                self.names[index] = name
            indices[position] = self.indices[name]
        return indices

    def release_indices(self, indices: np.ndarray) -> None:
        for index in indices.tolist():
            if self.indices.pop(self.names[index], None) is not None:
                self.names[index] = ""
                self._free_indices.append(index)

    def retain_indices(self, *indices: np.ndarray) -> None:
        """Release every index that is in none of the `indices` arrays, which may contain -1."""
        used = np.zeros(len(self) + 1, bool)
        for kept in indices:
            used[kept] = True
        self.release_indices(np.flatnonzero(~used[:-1]))
