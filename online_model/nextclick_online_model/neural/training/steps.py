"""Builds training steps on the device, several at a time and in a few fixed shapes.

All sizes come from the host's plan, so nothing here synchronises with the device. A step's clicks are the
inputs of its targets, then those of CSPM's views, then one padding click that the padding pairs refer to.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.neural.networks.batch import (
    ATTENTION_WINDOW,
    EARLIER_CLICKS,
    GAP_BUCKETS,
    LENGTH,
    MAX_REPEAT_COUNT,
    REPEATS,
    NetworkBatch,
)
from nextclick_online_model.neural.networks.embeddings import (
    EmbeddingBag,
    build_item_bags,
    has_enough_features,
)
from nextclick_online_model.neural.ops.pairs import AttentionPairs
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training.contrastive_loss import (
    VIEW_CLICKS,
    ContrastiveTargets,
    sample_views,
)
from nextclick_online_model.neural.training.negatives import NegativeSampler
from nextclick_online_model.neural.training.objective import LossTargets
from nextclick_online_model.neural.training.plan import StepPlan, compute_padded_size
from nextclick_online_model.neural.training.replay_buffer import EVENT, FIRST, ITEM, ReplayBuffer
from nextclick_online_model.settings import CONTEXT, ModelSettings

# Requests may lack timestamps, so this fraction of sessions is trained without them.
_TIME_DROPOUT = 0.3


class TrainingStep(NamedTuple):
    """`bags` produce the vectors of the batch's clicks, the targets and the negatives, in that order."""

    bags: list[EmbeddingBag]
    batch: NetworkBatch
    targets: LossTargets
    contrast: ContrastiveTargets | None


class StepBuilder:
    """Builds the steps of one pass, during which `metadata` must not change."""

    def __init__(
        self,
        ops: TorchOps,
        settings: ModelSettings,
        replay_buffer: ReplayBuffer,
        metadata: ItemMetadata,
        negatives: int,
        views: bool,
    ) -> None:
        self._ops, self._settings, self._replay_buffer, self._views = ops, settings, replay_buffer, views
        self._sampler = NegativeSampler(ops, negatives, replay_buffer, metadata.clicked)
        self._item_values, self._item_features = ops.upload_arrays(
            metadata.item_values, metadata.item_features
        )

    def build_steps(self, plan: StepPlan) -> list[TrainingStep]:
        """Return the steps of `plan`. All intermediate tensors have the step as their first dimension."""
        ops, steps, size = self._ops, plan.step_count, plan.size
        items, events, depths, targets = self._gather_clicks(plan)
        positions, contrast, view_clicks = ops.create_range(size), None, 0
        if self._views:
            views = sample_views(ops, items, depths)
            contrast, view_clicks = ContrastiveTargets.from_views(views), views.items[0].numel()
            items = torch.cat([items, views.items.flatten(1)], 1)
            depths = torch.cat([depths, (views.lengths - 1 - views.distances).clamp(min=0).flatten(1)], 1)
            view_ends = ops.create_range(view_clicks)[VIEW_CLICKS - 1 :: VIEW_CLICKS]
            positions = torch.cat([positions, size + view_ends])
        items, depths = pad(items, (0, 1), value=-1), pad(depths, (0, 1))
        events, positions = (
            pad(events, (0, view_clicks + 1)),
            pad(positions, (0, 1), value=size + view_clicks),
        )

        near_size = compute_padded_size(
            plan.count_max_pairs(ATTENTION_WINDOW) + view_clicks * (VIEW_CLICKS + 1) // 2 + 1
        )
        local_pairs = _build_causal_pairs(
            ops, ops.create_range(items.shape[1]), depths, ATTENTION_WINDOW, near_size
        )
        history_size = compute_padded_size(plan.count_max_pairs(CONTEXT) + view_clicks + 1)
        history = _build_causal_pairs(ops, positions, depths, CONTEXT, history_size)
        repeat_features = _compute_repeat_features(items, depths, positions, history)
        batch = NetworkBatch(positions.expand(steps, -1), events, local_pairs, history, *repeat_features)

        negatives = self._sampler.sample_negatives(steps)
        bags = self._build_bags(torch.cat([items, targets, negatives], 1))
        stacked = TrainingStep(
            bags, batch, LossTargets.from_batch(ops, batch, targets, negatives, self._sampler), contrast
        )
        return _unbind_steps(stacked, steps)

    def _gather_clicks(self, plan: StepPlan) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the input item, event code, position in the window and target item, each [steps, size]."""
        ops, shape = self._ops, (plan.step_count, plan.size)
        firsts, offsets = ops.upload_arrays(plan.windows[:, FIRST], plan.offsets)
        indices = ops.create_range(plan.step_count * plan.size).view(shape)
        windows = torch.searchsorted(offsets, indices, right=True) - 1
        depths = indices - offsets[windows]
        clicks = firsts[windows] + depths
        items, events = (
            self._replay_buffer.clicks[:, ITEM],
            self._replay_buffer.clicks[:, EVENT][clicks].long(),
        )
        untimed = (ops.sample_uniform(len(firsts)) < _TIME_DROPOUT)[windows] | (depths == 0)
        return items[clicks], events - events % GAP_BUCKETS * untimed, depths, items[clicks + 1]

    def _build_bags(self, items: Tensor) -> list[EmbeddingBag]:
        """Build the bags of `items`, with id dropout so that the shared embeddings learn to represent an item
        alone.
        """
        rows, absent = items.flatten().clamp(min=0), items[:, :, None] < 0
        values, features = (
            table.index_select(0, rows).view(*items.shape, table.shape[1]).masked_fill_(absent, -1)
            for table in (self._item_values, self._item_features)
        )
        if features.shape[2] and self._settings.item_dropout:
            described = has_enough_features(features)
            items = items.masked_fill(
                described & (self._ops.sample_uniform(*items.shape) < self._settings.item_dropout), -1
            )
        return build_item_bags(self._ops, items, values, features)


def _build_causal_pairs(
    ops: TorchOps, positions: Tensor, depths: Tensor, window: int, size: int
) -> AttentionPairs:
    """Build `size` pairs per step. Each position attends to at most `window` clicks, starting with itself.

    The last position receives the padding pairs.
    """
    counts = (depths.index_select(1, positions) + 1).clamp_(max=window)
    firsts = counts.cumsum(1) - counts
    rows = counts.new_zeros((len(depths), size)).scatter_(1, firsts[:, 1:], 1).cumsum(1)
    distances = (ops.create_range(size) - firsts.gather(1, rows)) * (rows < len(positions) - 1)
    return AttentionPairs(rows, positions.take(rows) - distances, distances, len(positions))


def _compute_repeat_features(
    items: Tensor, depths: Tensor, positions: Tensor, history: AttentionPairs
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `session_items` and the three `*_features` tensors of a `NetworkBatch`."""
    query_positions, beyond = positions.take(history.rows), items.shape[1]
    session_items = items.gather(1, history.sources)
    same = (session_items == items.gather(1, query_positions)) & (history.codes > 0)
    earlier = torch.zeros_like(depths).scatter_add_(1, query_positions, same.long())
    next_same = torch.full_like(depths, beyond)
    next_same.scatter_reduce_(1, history.sources, torch.where(same, query_positions, beyond), "amin")
    superseded = next_same.gather(1, history.sources) <= query_positions
    lengths = depths.index_select(1, positions) + 1
    repeats = torch.zeros_like(lengths).scatter_add_(1, history.rows, superseded.long())
    return (
        session_items.masked_fill_(superseded, -1),
        EARLIER_CLICKS + earlier.clamp_(max=MAX_REPEAT_COUNT),
        LENGTH + lengths,
        REPEATS + repeats.clamp_(max=MAX_REPEAT_COUNT),
    )


def _unbind_steps(stacked: Any, steps: int) -> list[Any]:
    """Split the nested tuples and lists in `stacked` into one copy per step, along each tensor's first dimension."""
    if isinstance(stacked, Tensor):
        return list(stacked.unbind())
    if not isinstance(stacked, tuple | list):
        return [stacked] * steps
    rebuild = getattr(stacked, "_make", list)
    return [rebuild(parts) for parts in zip(*(_unbind_steps(part, steps) for part in stacked), strict=True)]
