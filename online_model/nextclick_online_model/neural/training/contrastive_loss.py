"""CSPM's contrastive loss, over views encoded in the same step as the training sessions."""

from typing import NamedTuple

import torch
from torch import Tensor

from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training.augmentation import VIEWS, PaddedSessions, augment_sessions

VIEW_CLICKS = 5
_TARGETS_PER_SESSION, _MAX_SESSIONS = 40, 128
_TEMPERATURE = 0.2


class ContrastiveTargets(NamedTuple):
    """Per-session loss `weights` [sessions], and logit `offsets` [sessions, 2] that mask invalid negative views."""

    weights: Tensor
    offsets: Tensor

    @classmethod
    def from_views(cls, views: PaddedSessions) -> "ContrastiveTargets":
        """Give single-click sessions zero weight, and mask negative views that equal their anchor."""
        anchors, _, *negatives = views.items.chunk(len(VIEWS), -2)
        unchanged = torch.stack([(negative == anchors).all(-1) for negative in negatives], -1)
        counted = views.lengths[..., : anchors.shape[-2], 0] > 1
        return cls(counted / counted.sum(-1, keepdim=True).clamp(min=1), unchanged * -1e4)


def sample_views(ops: TorchOps, items: Tensor, depths: Tensor) -> PaddedSessions:
    """Return views of the last clicks of each step's first sessions. `items` and `depths` are [steps, clicks].

    `depths` is the zero-based position of each click in its session.
    """
    count = min(max(items.shape[1] // _TARGETS_PER_SESSION // 2, 1) * 2, _MAX_SESSIONS)
    ends_session = (depths > 0) & (depths.roll(-1, 1) == 0)
    ends = (~ends_session).byte().argsort(dim=1, stable=True)[:, :count]
    lengths = torch.where(ends_session.gather(1, ends), depths.gather(1, ends) + 1, 1).clamp(max=VIEW_CLICKS)
    indices = (ends[:, :, None] - ops.create_range(VIEW_CLICKS).flip(0)).clamp(min=0)
    return augment_sessions(
        ops,
        PaddedSessions.from_items(
            items.gather(1, indices.flatten(1)).view(indices.shape), lengths[:, :, None]
        ),
    )


def compute_contrastive_loss(ops: TorchOps, vectors: Tensor, contrast: ContrastiveTargets) -> Tensor:
    """Return the mean InfoNCE loss of each anchor against its positive view. `vectors` is [views, d]."""
    anchors, positives, negatives = ops.normalize_rows(vectors).tensor_split(
        [len(contrast.weights) * n for n in (1, 2)]
    )
    # The other sessions' positive views serve as in-batch negatives.
    negative_logits = (anchors * negatives.view(2, *anchors.shape)).sum(2).T + contrast.offsets
    logits = torch.cat([anchors @ positives.T, negative_logits], 1) / _TEMPERATURE
    return -logits.log_softmax(1).diagonal() @ contrast.weights
