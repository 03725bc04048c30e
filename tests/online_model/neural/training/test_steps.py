"""Tests that steps built on the device match the host's plan."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Sessions
from nextclick_online_model.neural.training.negatives import NegativeSampler
from nextclick_online_model.neural.training.objective import compute_next_item_loss
from nextclick_online_model.neural.training.plan import StepPlan, compute_padded_size
from nextclick_online_model.neural.training.replay_buffer import FIRST, TARGETS
from tests.online_model.neural.helpers import (
    ITEMS,
    build_steps,
    create_full_metadata,
    create_trainer,
    generate_full_sessions,
)


def get_targets(replay_buffer, windows):
    return [
        item
        for first, count in windows[:, [FIRST, TARGETS]]
        for item in replay_buffer.items[first + 1 :][:count]
    ]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 130), min_size=1, max_size=8).filter(lambda lengths: max(lengths) > 1),
    st.integers(2, 70),
)
def test_plan_covers_each_target_once_in_equal_steps(lengths, size):
    sessions = Sessions.from_lists(
        [200 * number + np.arange(length) for number, length in enumerate(lengths)]
    )
    replay_buffer = create_trainer().replay_buffer
    steps = [
        get_targets(replay_buffer, step.windows)
        for step in StepPlan.from_windows(replay_buffer.add_sessions(sessions), size).split_steps(1)
    ]
    assert {len(step) for step in steps} == {size}
    assert [item for step in steps for item in step if item >= 0] == [
        item for item in sessions.items if item % 200
    ]


def test_replay_buffer_evicts_oldest_sessions_on_host_and_device():
    replay_buffer, rng = create_trainer(remembered_clicks=100).replay_buffer, np.random.default_rng(0)
    for number in range(100):
        replay_buffer.add_sessions(Sessions.from_lists([4 * number + np.arange(4)]))
    kept = replay_buffer.items[replay_buffer.items >= 0]
    assert 70 <= len(kept) <= 100
    assert (
        kept.tolist()
        == list(range(400 - len(kept), 400))
        == np.flatnonzero(replay_buffer.item_counts).tolist()
    )
    assert replay_buffer.clicks[: replay_buffer.size, 0].tolist() == replay_buffer.items.tolist()
    replayed = get_targets(replay_buffer, replay_buffer.sample_windows(500, rng, 2.0))
    assert len(replayed) == 500
    assert set(replayed) <= {item for item in kept if item % 4}


def test_long_pass_uses_few_shapes():
    _, steps = build_steps(create_trainer(), generate_full_sessions(2000), create_full_metadata())
    shapes = {
        (len(step.bags[0].indices), len(step.batch.local_pairs.rows), len(step.batch.history.rows))
        for step in steps
    }
    assert len(steps) > 80
    assert len(shapes) <= 6
    assert all(count <= compute_padded_size(count) <= count * 1.125 for count in range(1, 5000))


def test_negative_weights_are_unbiased_over_clicked_items():
    trainer, clicked = create_trainer(), np.arange(ITEMS + 100) < ITEMS
    trainer.replay_buffer.add_sessions(generate_full_sessions(300))
    sampler = NegativeSampler(trainer.ops, 128, trainer.replay_buffer, clicked)
    drawn = sampler.sample_negatives(2000)
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in drawn.numpy())
    mean_weights = (
        np.bincount(
            drawn.flatten() + 1, sampler.compute_importance_weights(drawn).flatten(), len(clicked) + 1
        )[1:]
        / 2000
    )
    np.testing.assert_allclose(mean_weights, clicked, atol=0.2)


def test_loss_equals_full_cross_entropy_when_all_items_are_sampled():
    trainer = create_trainer(negatives=4096, batch_targets=8, contrastive_weight=0)
    _, (step,) = build_steps(
        trainer, Sessions.from_lists([[0, 1, 0, 1, 2], [3, 4, 4]]), ItemMetadata(np.empty((6, 0), np.int32))
    )
    generator = torch.Generator().manual_seed(0)
    vectors, sessions = torch.randn(6, 4, generator=generator), torch.randn(9, 4, generator=generator)
    logits = sessions @ vectors.T
    _, targets, negatives = step.bags[0].indices[:, 0].tensor_split([9, 17])
    session_item_logits = logits[step.batch.history.rows, step.batch.session_items]
    losses = compute_next_item_loss(
        trainer.ops, sessions[:8], session_item_logits, vectors[targets], vectors[negatives], step.targets
    )
    expected = -logits.log_softmax(1)[range(6), [1, 0, 1, 2, 4, 4]]
    assert losses.tolist() == pytest.approx([*expected.tolist(), 0, 0], abs=1e-4)


def test_item_dropout_applies_only_to_items_with_features():
    metadata = create_full_metadata()
    features = np.where(
        np.arange(ITEMS)[:, None] < ITEMS // 2, np.int32(40), np.full((ITEMS, 4), -1, np.int32)
    )
    _, steps = build_steps(
        create_trainer(item_dropout=0.5),
        generate_full_sessions(300),
        replace(metadata, item_features=features),
    )
    id_indices, values, words = (torch.cat([step.bags[part].indices for step in steps]) for part in range(3))
    described, dropped = words[:, 0] >= 0, id_indices[:, 0] < 0
    assert dropped[described].float().mean() == pytest.approx(0.5, abs=0.05)
    assert not dropped[~described & (values[:, 0] >= 0)].any()
