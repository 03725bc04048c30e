"""CSPM's session augmentations, computed on the training device."""

from typing import NamedTuple

import torch
from torch import Tensor

from nextclick_online_model.neural.ops.torch_ops import TorchOps

VIEWS = ("anchor", "positive", "reordered", "mixed")
MASKED = -1
_MASK_PROBABILITY = 0.3


class PaddedSessions(NamedTuple):
    """Left-padded `items` [..., sessions, width]. The last `lengths` [..., sessions, 1] columns are clicks."""

    items: Tensor
    lengths: Tensor

    @classmethod
    def from_items(cls, items: Tensor, lengths: Tensor) -> "PaddedSessions":
        return cls(items.masked_fill(cls(items, lengths).distances >= lengths, MASKED), lengths)

    @property
    def distances(self) -> Tensor:
        """The distance of each column from the last one, [width]."""
        return torch.arange(self.items.shape[-1] - 1, -1, -1, device=self.items.device)

    def gather_from_end(self, distances: Tensor) -> Tensor:
        return self.items.gather(-1, (self.items.shape[-1] - 1 - distances).clamp(min=0))


def augment_sessions(ops: TorchOps, sessions: PaddedSessions) -> PaddedSessions:
    """Concatenate the `VIEWS` of all `sessions`. Half of the positives are masked, and half are subsequences."""
    first, second = (
        PaddedSessions(*half) for half in zip(*(part.chunk(2, -2) for part in sessions), strict=True)
    )
    views = (
        sessions,
        mask_items(ops, first),
        sample_subsequence(ops, second),
        shuffle_items(ops, sessions),
        mix_sessions(ops, sessions),
    )
    return PaddedSessions(*(torch.cat(parts, -2) for parts in zip(*views, strict=True)))


def mask_items(ops: TorchOps, sessions: PaddedSessions) -> PaddedSessions:
    hidden = ops.sample_uniform(*sessions.items.shape) < _MASK_PROBABILITY
    hidden &= sessions.distances != _sample_below(ops, sessions.lengths)
    return PaddedSessions(sessions.items.masked_fill(hidden, MASKED), sessions.lengths)


def sample_subsequence(ops: TorchOps, sessions: PaddedSessions) -> PaddedSessions:
    lengths = (sessions.lengths + 1) // 2 + _sample_below(ops, sessions.lengths // 2)
    dropped_at_end = _sample_below(ops, sessions.lengths - lengths + 1)
    return PaddedSessions.from_items(sessions.gather_from_end(sessions.distances + dropped_at_end), lengths)


def shuffle_items(ops: TorchOps, sessions: PaddedSessions) -> PaddedSessions:
    order = (ops.sample_uniform(*sessions.items.shape) + 2 * (sessions.distances < sessions.lengths)).argsort(
        -1
    )
    return PaddedSessions(sessions.items.gather(-1, order), sessions.lengths)


def mix_sessions(ops: TorchOps, sessions: PaddedSessions) -> PaddedSessions:
    """Replace the second half of each session with random clicks from the previous session in the batch."""
    donors = PaddedSessions(*(part.roll(1, -2) for part in sessions))
    donated = donors.gather_from_end(_sample_below(ops, donors.lengths.expand_as(donors.items)))
    replaced = sessions.distances < (sessions.lengths + 1) // 2
    return PaddedSessions(torch.where(replaced, donated, sessions.items), sessions.lengths)


def _sample_below(ops: TorchOps, ends: Tensor) -> Tensor:
    """Return a uniform random integer in [0, end) for each of `ends`, or 0 where end is 0."""
    return (ops.sample_uniform(*ends.shape) * ends).long()
