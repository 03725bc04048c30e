"""A small MLP that adds a residual to each candidate's prior, with one output per goal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array, StateDict, allocating_kernel, internal_kernel, kernel
from nextclick_online_model.data.sessions import PURCHASE
from nextclick_online_model.hybrid.dense import apply_dense_relu
from nextclick_online_model.hybrid.examples import InputIndices, RankerExamples

# The first feature is the prior logit, scaled to about ±1 like the others.
PRIOR, PRIOR_SCALE = 0, 0.3
_HIDDEN = (48, 16)
_LAYERS = ("0", "1", "2", "3", "4", "goals")
_RATE, _DECAY = 0.003, 0.02
_BETAS = 0.9, 0.99
_MIN_RESTARTED_STEPS = 100
# A candidate with a smaller logit gradient is backpropagated with proportional probability, and reweighted.
_MIN_GRADIENT = 0.04


class _Layers(NamedTuple):
    """Weights for a subset of the inputs. `heads` is [goals, narrow]."""

    first: Array
    first_bias: Array
    second: Array
    second_bias: Array
    heads: Array

    @classmethod
    def from_weights(cls, weights: Sequence[Array], inputs: InputIndices) -> "_Layers":
        """Each goal's head is a shared layer plus a residual, so rare goals benefit from training on views."""
        first, first_bias, second, second_bias, shared, by_goal = weights
        return cls(first.take(inputs, axis=1), first_bias, second, second_bias, shared + by_goal)


class Ranker:
    """The first `base_input_count` inputs are always present. The weights of the others are initialised to zero."""

    def __init__(self, inputs: int, base_input_count: int, rng: np.random.Generator) -> None:
        self._random = rng
        wide, narrow = _HIDDEN
        shapes = ((wide, inputs), (wide, 1), (narrow, wide), (narrow, 1), (1, narrow), (PURCHASE + 1, narrow))
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        # Rows: weights, their moving average, gradients, and Adam's two moments. Inference uses the moving
        # average, which has lower variance than the last step.
        self._parameters = np.zeros((5, ends[-1]), np.float32)
        self._weights, self._serving, self._gradients = (
            [part.reshape(shape) for part, shape in zip(np.split(row, ends[:-1]), shapes, strict=True)]
            for row in self._parameters[:3]
        )
        self._weights[0][:, :base_input_count] = rng.normal(0, wide**-0.5, (wide, base_input_count))
        self._weights[2][:] = rng.normal(0, wide**-0.5, (narrow, wide))
        self._parameters[1] = self._parameters[0]
        self._prepared: dict[InputIndices, _Layers] = {}
        self.steps = self._optimizer_steps = 0

    def score_candidates(self, features: Array, inputs: InputIndices, goal: int) -> Array:
        """Map `features` [n, F, C] to logits [n, C]."""
        if (layers := self._prepared.get(inputs)) is None:
            layers = self._prepared[inputs] = _Layers.from_weights(self._serving, inputs)
        return _score_rows(features, goal, *layers)

    def restart_schedules(self, retained_fraction: float) -> None:
        """Scale `steps`, so that sampling and weight averaging are as fast as for a younger ranker."""
        self.steps = min(self.steps, max(int(self.steps * retained_fraction), _MIN_RESTARTED_STEPS))

    def train(self, examples: RankerExamples, step_size: int, passes: int = 1) -> None:
        for _ in range(passes):
            order = self._random.permutation(len(examples.labels))
            for start in range(0, len(order), step_size):
                self.compute_gradients(examples, order[start : start + step_size], step_size)
                if np.isfinite(self._parameters[2].sum()):
                    self.steps += 1
                    self._optimizer_steps += 1
                    averaging_rate = max(8 / (self.steps + 7), 0.003)
                    _apply_adamw(self._parameters, self._optimizer_steps, _RATE, averaging_rate)
        self._prepared = {}

    def compute_gradients(self, examples: RankerExamples, rows: Array, step_size: int) -> list[Array]:
        """Return an unbiased estimate of the gradients of the cross-entropy of `rows`, divided by `step_size`."""
        layers = _Layers.from_weights(self._weights, examples.inputs)
        features, wide, narrow, errors = _sample_activations(
            *examples[:3], rows, self._random.random(len(rows)), _MIN_GRADIENT, *layers
        )
        errors /= step_size
        first, first_bias, second, second_bias, shared, by_goal = self._gradients
        by_goal[:] = errors.T @ narrow
        shared[0] = by_goal.sum(axis=0)
        errors = _apply_relu_gradient(errors @ layers.heads, narrow, second_bias.ravel())
        second[:] = errors.T @ wide
        errors = _apply_relu_gradient(errors @ layers.second, wide, first_bias.ravel())
        first[:] = 0
        first[:, examples.inputs] = errors.T @ features
        return self._gradients

    def get_state_dict(self) -> StateDict:
        return dict(zip(_LAYERS, self._serving, strict=True)) | {"steps": np.array([self.steps])}

    def load_state_dict(self, state: StateDict) -> None:
        """Load `state`. Weights that it lacks, as in earlier formats, are set to zero."""
        self._parameters[:] = 0
        for name, weights in zip(_LAYERS, self._weights, strict=True):
            stored = state.get(name, weights[:, :0])
            weights[:, : stored.shape[1]] = stored
        self._parameters[1] = self._parameters[0]
        self.steps, self._optimizer_steps, self._prepared = int(state["steps"][0]), 0, {}


@internal_kernel
def _compute_logits(features: Array, narrow: Array, head: Array, logits: Array) -> None:
    for column in range(len(logits)):
        logits[column] = features[PRIOR, column] * np.float32(1 / PRIOR_SCALE)
    for unit in range(len(head)):
        activations, weight = narrow[unit], head[unit]
        for column in range(len(logits)):
            logits[column] += weight * activations[column]


@allocating_kernel
def _score_rows(
    features: Array,
    goal: int,
    first: Array,
    first_bias: Array,
    second: Array,
    second_bias: Array,
    heads: Array,
) -> Array:
    width = features.shape[2]
    logits = np.empty((len(features), width), np.float32)
    wide, narrow = np.empty((len(first), width), np.float32), np.empty((len(second), width), np.float32)
    for row in range(len(features)):
        apply_dense_relu(first, first_bias, features[row], wide)
        apply_dense_relu(second, second_bias, wide, narrow)
        _compute_logits(features[row], narrow, heads[goal], logits[row])
    return logits


@internal_kernel
def _convert_to_errors(logits: Array, present: Array, labels: Array) -> None:
    """Replace `logits` [C] with the gradient of the cross-entropy with `labels`, which sum to at most 1."""
    top, total, label_mass = np.float32(-1e30), np.float32(1e-30), np.float32(0)
    for column in range(len(logits)):
        top = max(top, logits[column]) if present[column] else top
        label_mass += labels[column]
    for column in range(len(logits)):
        logits[column] = np.exp(logits[column] - top) if present[column] and label_mass else 0
        total += logits[column]
    for column in range(len(logits)):
        logits[column] = logits[column] * (label_mass / total) - labels[column]


@internal_kernel
def _copy_column(source: Array, column: int, out: Array) -> None:
    for row in range(len(source)):
        out[row] = source[row, column]


@allocating_kernel
def _sample_activations(
    features: Array,
    present: Array,
    labels: Array,
    rows: Array,
    phases: Array,
    min_gradient: float,
    first: Array,
    first_bias: Array,
    second: Array,
    second_bias: Array,
    heads: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return the features, both hidden layers and the logit gradients of sampled candidates, each [m, ...].

    Most candidates of `rows` have a negligible gradient. Sampling is systematic, from `phases` in [0, 1).
    """
    _, goals, width = labels.shape
    wide, narrow = np.empty((len(first), width), np.float32), np.empty((len(second), width), np.float32)
    errors, size, count = np.empty((goals, width), np.float32), len(rows) * width, 0
    sampled = (
        np.empty((size, features.shape[1]), np.float32),
        np.empty((size, len(first)), np.float32),
        np.empty((size, len(second)), np.float32),
        np.empty((size, len(heads)), np.float32),
    )
    for index, row in enumerate(rows):
        apply_dense_relu(first, first_bias, features[row], wide)
        apply_dense_relu(second, second_bias, wide, narrow)
        for goal in range(goals):
            _compute_logits(features[row], narrow, heads[goal], errors[goal])
            _convert_to_errors(errors[goal], present[row], labels[row, goal])
        phase = phases[index]
        for column in range(width):
            magnitude = np.float32(0)
            for goal in range(goals):
                magnitude += abs(errors[goal, column])
            probability = magnitude / min_gradient if magnitude < min_gradient else 1.0
            phase += probability
            if phase >= 1:
                phase -= 1
                _copy_column(features[row], column, sampled[0][count])
                _copy_column(wide, column, sampled[1][count])
                _copy_column(narrow, column, sampled[2][count])
                for goal in range(len(heads)):
                    sampled[3][count, goal] = errors[goal, column] / probability if goal < goals else 0
                count += 1
    return sampled[0][:count], sampled[1][:count], sampled[2][:count], sampled[3][:count]


@kernel
def _apply_relu_gradient(errors: Array, activations: Array, bias_gradient: Array) -> Array:
    """Zero `errors` [m, units] where `activations` are zero, and write their column sums to `bias_gradient`."""
    for unit in range(len(bias_gradient)):
        bias_gradient[unit] = 0
    for row in range(len(errors)):
        for unit in range(errors.shape[1]):
            errors[row, unit] *= np.float32(activations[row, unit] > 0)
            bias_gradient[unit] += errors[row, unit]
    return errors


@kernel
def _apply_adamw(parameters: Array, step: int, learning_rate: float, averaging_rate: float) -> None:
    weights, averages, gradients = parameters[0], parameters[1], parameters[2]
    means, squares = parameters[3], parameters[4]
    mean_rate, square_rate = np.float32(1 - _BETAS[0]), np.float32(1 - _BETAS[1])
    scale = np.float32(learning_rate * np.sqrt(1 - _BETAS[1] ** step) / (1 - _BETAS[0] ** step))
    retention, averaging = np.float32(1 - learning_rate * _DECAY), np.float32(averaging_rate)
    for index in range(len(weights)):
        means[index] += mean_rate * (gradients[index] - means[index])
        squares[index] += square_rate * (gradients[index] * gradients[index] - squares[index])
        update = scale * means[index] / (np.sqrt(squares[index]) + np.float32(1e-8))
        weights[index] = retention * weights[index] - update
        averages[index] += averaging * (weights[index] - averages[index])
