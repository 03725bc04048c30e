"""The next-item loss: a sampled softmax that always includes the session's items."""

from typing import NamedTuple

import torch
from torch import Tensor

from nextclick_online_model.neural.networks.batch import NetworkBatch
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training.negatives import NegativeSampler, find_negative_columns

_MAX_LOGIT = 60


class LossTargets(NamedTuple):
    """Loss inputs for a step's explicit logits: those of the history pairs, followed by those of the targets.

    Per logit, `rows` is its query, `counted` is 1 if it enters that query's softmax, `correct` is 1 if it is
    the target, and `columns` is its item's column among the negatives, which is masked to avoid double
    counting.
    """

    rows: Tensor
    counted: Tensor
    correct: Tensor
    columns: Tensor
    # Per target: the log of its importance weight, and 1 unless it is padding.
    corrections: Tensor
    present: Tensor
    negative_weights: Tensor

    @classmethod
    def from_batch(
        cls, ops: TorchOps, batch: NetworkBatch, targets: Tensor, negatives: Tensor, sampler: NegativeSampler
    ) -> "LossTargets":
        """Build the targets of several steps. The first dimension of every tensor is the step."""
        size, history = targets.shape[1], batch.history
        session_items, history_rows = (
            batch.session_items.masked_fill(history.rows >= size, -1),
            history.rows.clamp(max=size - 1),
        )
        repeated = (session_items >= 0) & (session_items == targets.gather(1, history_rows))
        is_new_item = torch.zeros_like(targets).scatter_add_(1, history_rows, repeated.int()) == 0
        return cls(
            torch.cat([history_rows, ops.create_range(size).expand_as(targets)], 1),
            torch.cat([session_items >= 0, is_new_item], 1).float(),
            torch.cat([repeated, is_new_item], 1).float(),
            find_negative_columns(torch.cat([session_items, targets], 1), negatives),
            sampler.compute_importance_weights(targets).clamp_(min=1).log_(),
            (targets >= 0).float(),
            sampler.compute_importance_weights(negatives),
        )


def compute_next_item_loss(
    ops: TorchOps,
    sessions: Tensor,
    session_item_logits: Tensor,
    target_vectors: Tensor,
    negative_vectors: Tensor,
    targets: LossTargets,
) -> Tensor:
    """Return the cross-entropy [targets] given the session vectors `sessions` [targets, d]."""
    logits = torch.cat([session_item_logits, (sessions * target_vectors).sum(1) + targets.corrections])
    excluded = (targets.rows, targets.columns)
    mass = ops.compute_partition(sessions, negative_vectors, targets.negative_weights, excluded)
    mass = mass.index_add(0, targets.rows, logits.clamp(max=_MAX_LOGIT).exp() * targets.counted)
    return (mass + 1e-20).log().index_add(
        0, targets.rows, logits * targets.correct, alpha=-1
    ) * targets.present
