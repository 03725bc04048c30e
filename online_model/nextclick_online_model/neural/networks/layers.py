"""Layers whose weights are numpy arrays or torch tensors."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.random import Generator

from nextclick_online_model.arrays import Array
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import TensorLike


def create_weight(values: object) -> Array:
    return np.array(values, np.float32)


class Layer:
    """Base layer. Every attribute with a `shape` is a weight, stored under its dotted attribute path."""

    def get_weights(self) -> dict[str, TensorLike]:
        return {path: getattr(layer, name) for path, layer, name in self._iter_weights("")}

    def load_weights(self, weights: Mapping[str, TensorLike]) -> None:
        for path, layer, name in self._iter_weights(""):
            setattr(layer, name, weights[path])

    def _iter_weights(self, prefix: str) -> Iterator[tuple[str, "Layer", str]]:
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                yield from value._iter_weights(f"{prefix}{name}.")
            elif isinstance(value, list):
                for layer_index, layer in enumerate(value):
                    yield from layer._iter_weights(f"{prefix}{name}.{layer_index}.")
            elif hasattr(value, "shape"):
                yield prefix + name, self, name


class Linear(Layer):
    def __init__(self, inputs: int, outputs: int, rng: Generator, *, small: bool = False) -> None:
        """`small` scales down the initial weights, so that a residual branch starts near zero."""
        bound = inputs**-0.5
        self.weight = create_weight(rng.uniform(-bound, bound, (inputs, outputs)) * (0.1 if small else 1))
        self.bias = create_weight(rng.uniform(-bound, bound, outputs) * (not small))

    def __call__(self, ops: Ops, inputs: TensorLike) -> TensorLike:
        return ops.apply_linear(inputs, self.weight, self.bias)


class LayerNorm(Layer):
    def __init__(self, width: int) -> None:
        self.gain, self.bias = create_weight(np.ones(width)), create_weight(np.zeros(width))

    def __call__(self, ops: Ops, rows: TensorLike) -> TensorLike:
        return ops.apply_layer_norm(rows, self.gain, self.bias)


class FeedForward(Layer):
    def __init__(self, width: int, rng: Generator) -> None:
        self.norm = LayerNorm(width)
        self.expand = Linear(width, 2 * width, rng)
        self.shrink = Linear(2 * width, width, rng, small=True)

    def __call__(self, ops: Ops, states: TensorLike) -> TensorLike:
        return self.shrink(ops, ops.apply_relu(self.expand(ops, self.norm(ops, states))))


def create_recency_bias(distances: int) -> Array:
    return create_weight(-0.5 * np.log(np.arange(1, distances + 1)))
