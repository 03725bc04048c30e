"""Adam, on torch's fused kernel."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """Unlike `torch.optim.Adam`, it imports no compiler, which takes seconds, and never queries an unused GPU."""

    def __init__(self, weights: Iterable[Tensor], betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self._betas = betas
        self.gradient_means = {weight: torch.zeros_like(weight) for weight in weights}
        self._square_means = {weight: torch.zeros_like(weight) for weight in self.gradient_means}
        self._step_counts = {
            weight: weight.new_zeros((), dtype=torch.float32) for weight in self.gradient_means
        }

    @torch.no_grad()
    def apply_gradients(self, learning_rate: float) -> None:
        """Update the weights that have a gradient, and clear those gradients."""
        gradients = {weight: weight.grad for weight in self.gradient_means if weight.grad is not None}
        adam(
            list(gradients),
            list(gradients.values()),
            [self.gradient_means[weight] for weight in gradients],
            [self._square_means[weight] for weight in gradients],
            [],
            [self._step_counts[weight] for weight in gradients],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        for weight in gradients:
            weight.grad = None
