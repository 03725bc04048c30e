"""Detects a plugin encoder whose states depend on later clicks or on other sessions."""

from collections.abc import Callable

import torch
from torch import Tensor

from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.settings import CONTEXT

_SESSION_COUNT = 3
_PREFIX_LENGTHS = (1, 2, 3, 5, 12, 27, CONTEXT - 1)
# Of the largest state. Rounding differs with the input's shape, by about 1e-6.
_TOLERANCE = 1e-4


@torch.no_grad()
def require_causal_encoder(encode: Callable[[Tensor], Tensor], name: str, dimensions: int) -> None:
    """Raise `PluginError` unless `encode` gives a prefix the same states alone as within a batch of sessions.

    All prefixes of a session are scored in one pass, so such a dependency would show a model its targets.
    """
    clicks = torch.randn((_SESSION_COUNT, CONTEXT, dimensions), generator=torch.Generator().manual_seed(0))
    states = encode(clicks.clone())
    limit = _TOLERANCE * states.abs().max()
    for index, length in enumerate(_PREFIX_LENGTHS):
        row = slice(index % _SESSION_COUNT, index % _SESSION_COUNT + 1)
        if (encode(clicks[row, :length].clone()) - states[row, :length]).abs().max() > limit:
            raise PluginError(
                f"{name} is not causal: its states for a session's first {length} click(s) depend on later clicks "
                "or on other sessions, so it would see the items that it must predict. Use a causal mask, "
                "`bidirectional=False` and `batch_first=True`, and do not pool or normalise over the length."
            )
