"""Training examples of the rankers, and a buffer for replaying rare ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array

# Indices of the ranker inputs that a feature array provides, in ascending order.
InputIndices = tuple[int, ...]
# Buffered features are int16 fixed-point numbers, which convert several times faster than float16.
_FIXED_POINT_SCALE, _MAX_FEATURE = np.float32(1024), 31


class RankerExamples(NamedTuple):
    """`features` [n, F, C], `present` [n, C], and `labels` [n, goals, C], the target probability of each
    candidate.
    """

    features: Array
    present: Array
    labels: Array
    inputs: InputIndices

    @classmethod
    def concatenate(cls, parts: Sequence["RankerExamples"]) -> "RankerExamples":
        if len(parts) == 1:
            return parts[0]
        inputs = tuple(sorted({input_index for part in parts for input_index in part.inputs}))
        columns = zip(*(part.add_inputs(inputs)[:3] for part in parts), strict=True)
        features, present, labels = map(np.concatenate, columns)
        return cls(features, present, labels, inputs)

    def add_inputs(self, inputs: InputIndices) -> "RankerExamples":
        """Return examples with `inputs`, a superset of `self.inputs`. The added features are zero."""
        if inputs == self.inputs:
            return self
        features = np.zeros((len(self.present), len(inputs), self.present.shape[1]), self.features.dtype)
        features[:, np.searchsorted(inputs, self.inputs)] = self.features
        return self._replace(features=features, inputs=inputs)

    def select_rows(self, rows: Array) -> "RankerExamples":
        return RankerExamples(self.features[rows], self.present[rows], self.labels[rows], self.inputs)

    def drop_unlabelled_rows(self) -> "RankerExamples":
        return self.select_rows(np.flatnonzero(self.labels.any(axis=(1, 2))))


class ExampleBuffer:
    """A ring buffer of the latest `capacity` examples. It is not part of a stored model."""

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self._capacity, self._random = capacity, rng
        self.clear()

    def clear(self) -> None:
        self._stored: RankerExamples | None = None
        self._added_count = 0

    def add_examples(self, new: RankerExamples) -> None:
        if self._stored is None:
            features = np.zeros((self._capacity, *new[0].shape[1:]), np.int16)
            present = np.zeros((self._capacity, *new[1].shape[1:]), np.bool_)
            labels = np.zeros((self._capacity, *new[2].shape[1:]), np.float32)
            self._stored = RankerExamples(features, present, labels, new.inputs)
        inputs = tuple(sorted({*self._stored.inputs, *new.inputs}))
        self._stored, new = self._stored.add_inputs(inputs), new.add_inputs(inputs)
        rows = (self._added_count + np.arange(len(new.labels))) % self._capacity
        self._stored.features[rows] = new.features.clip(-_MAX_FEATURE, _MAX_FEATURE) * _FIXED_POINT_SCALE
        self._stored.present[rows], self._stored.labels[rows] = new.present, new.labels
        self._added_count += len(rows)

    def mix_with_samples(self, new: RankerExamples, count: int) -> RankerExamples:
        """Return `new` followed by `count` examples sampled from the buffer."""
        if self._stored is None or not (count and self._added_count):
            return new
        rows = self._random.integers(min(self._added_count, self._capacity), size=count)
        sampled = self._stored.select_rows(rows)
        features = np.multiply(sampled.features, 1 / _FIXED_POINT_SCALE, dtype=np.float32)
        return RankerExamples.concatenate([new, sampled._replace(features=features)])
