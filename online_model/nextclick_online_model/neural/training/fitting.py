"""Offline training: multiple epochs over a history, with early stopping on later sessions."""

from collections.abc import Callable

import numpy as np

from nextclick_online_model.arrays import Array
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import VIEWED, RankedItems
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.models.base import ProgressCallback
from nextclick_online_model.neural.training.replay_buffer import TARGETS
from nextclick_online_model.neural.training.threads import use_single_thread
from nextclick_online_model.neural.training.trainer import Trainer

LogitFunction = Callable[[Queries, ItemMetadata, int, Array], RankedItems]

_VALIDATION_TARGETS = 10_000
_CHUNK_TARGETS = 80_000
_MAX_REPLAYED_TARGETS = 80_000
_MIN_IMPROVEMENT_RATIO = 1.004
_REDUCED_RATE_SCALE = 0.3
_UNIFORM_RECENCY = 1.0
_REPEAT_LIFTS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@use_single_thread()
def fit_history(
    trainer: Trainer,
    windows: Array,
    validation: Sessions,
    metadata: ItemMetadata,
    progress: ProgressCallback,
    publish_weights: Callable[[ItemMetadata], None],
    compute_logits: LogitFunction,
) -> float:
    """Train on `windows` of the replay buffer, and return the repeat lift of the best epoch.

    Reduce the learning rate at the first plateau on `validation`, and stop at the second.
    `compute_logits` scores with the weights of the last `publish_weights` call.
    """
    targets = int(windows[:, TARGETS].sum())
    validation_windows = validation.split_windows().sample_sessions(_VALIDATION_TARGETS, trainer.random)
    is_pretrained = len(trainer.replay_buffer.windows) > len(windows)
    replay = min(trainer.replay, _MAX_REPLAYED_TARGETS / targets) if is_pretrained else 0
    # Training on chunks in time order biases the network towards recent preferences.
    chunks = np.array_split(windows, max(round(targets / _CHUNK_TARGETS), 1))
    best, best_state, best_lift, learning_rate_scale = -1.0, None, 0.0, 1.0
    lifts = _REPEAT_LIFTS if trainer.settings.repeat_term else _REPEAT_LIFTS[:1]
    for epoch in range(1, trainer.settings.max_epochs + 1):
        for chunk in chunks:
            losses = trainer.train_windows(chunk, metadata, replay, learning_rate_scale, _UNIFORM_RECENCY)
        publish_weights(metadata)
        ndcg, lift = _compute_validation_ndcg(compute_logits, lifts, validation_windows, metadata)
        progress(f"epoch {epoch}: loss {losses.mean():.3f}, validation NDCG@20 {100 * ndcg:.2f}")
        stalled = ndcg <= best * _MIN_IMPROVEMENT_RATIO
        if ndcg > best:
            best, best_state, best_lift = ndcg, trainer.get_state_dict(), lift
        elif best_state is not None:
            trainer.load_state_dict(best_state)
        if stalled and learning_rate_scale == _REDUCED_RATE_SCALE:
            break
        # A pretrained network needs only one epoch at the full learning rate.
        learning_rate_scale = _REDUCED_RATE_SCALE if stalled or is_pretrained else learning_rate_scale
    publish_weights(metadata)
    return best_lift


@use_single_thread()
def fit_latest(
    trainer: Trainer, windows: Array, metadata: ItemMetadata, publish_weights: Callable[[ItemMetadata], None]
) -> None:
    """Train on the held-out `windows`, which are the most recent and so the closest to future traffic."""
    for learning_rate_scale in (1.0, 0.6, _REDUCED_RATE_SCALE):
        trainer.train_windows(windows, metadata, trainer.replay, learning_rate_scale)
    publish_weights(metadata)


def _compute_validation_ndcg(
    compute_logits: LogitFunction, lifts: tuple[float, ...], windows: Sessions, metadata: ItemMetadata
) -> tuple[float, float]:
    """Return the best NDCG@20 over `lifts`, which are logit bonuses for session items, and that lift.

    The network becomes overconfident in memorised items, which then outrank repeats.
    """
    all_items_mask, gains = np.ones(metadata.item_count, np.bool_), np.zeros(len(lifts))
    for batch in windows.iter_batches(2048):
        queries, targets = Queries.from_windows(batch, metadata.item_values)
        found = compute_logits(queries, metadata, 20, all_items_mask)
        for index, lift in enumerate(lifts):
            ranks = (
                found.boost_reason(VIEWED, lift)
                .select_top_k(20, np.empty(0, np.int32), all_items_mask)
                .find_ranks(targets)
            )
            gains[index] += (1 / np.log2(ranks[ranks > 0] + 1)).sum()
    return gains.max() / max(windows.target_count, 1), lifts[gains.argmax()]
