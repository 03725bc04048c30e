import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training import augmentation
from nextclick_online_model.neural.training.contrastive_loss import (
    ContrastiveTargets,
    compute_contrastive_loss,
)
from tests.online_model.helpers import (
    create_metadata,
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)

CPU = torch.device("cpu")


def pad_sessions(sessions, width=12):
    items = torch.tensor([[augmentation.MASKED] * (width - len(session)) + session for session in sessions])
    return augmentation.PaddedSessions(items, torch.tensor([[len(session)] for session in sessions]))


def convert_to_lists(views):
    return [
        row[-length:] for row, (length,) in zip(views.items.tolist(), views.lengths.tolist(), strict=True)
    ]


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.integers(2, 12), min_size=2, max_size=6), st.integers(0, 99))
def test_augmentations_satisfy_invariants(lengths, seed):
    originals = [[100 * number + click for click in range(length)] for number, length in enumerate(lengths)]
    changes = (
        augmentation.mask_items,
        augmentation.sample_subsequence,
        augmentation.shuffle_items,
        augmentation.mix_sessions,
    )
    views = [convert_to_lists(change(TorchOps(CPU, seed), pad_sessions(originals))) for change in changes]
    for original, masked, part, reordered, mixed in zip(originals, *views, strict=True):
        assert all(item in (was, augmentation.MASKED) for item, was in zip(masked, original, strict=True))
        assert max(masked) >= 0
        assert len(part) < len(original)
        assert part == original[original.index(part[0]) :][: len(part)]
        assert sorted(reordered) == original
        assert mixed[0] == original[0]
        assert mixed[-1] not in [*original, augmentation.MASKED]


def test_contrastive_loss_equals_infonce():
    views = pad_sessions([[1, 2], [3, 4], [1], [3], [2, 1], [3, 4], [1, 4], [3, 2]])
    east, north = [1.0, 0.0], [0.0, 1.0]
    vectors = torch.tensor([east, north, east, north, north, north, north, east])
    # The second session's reordered view equals its anchor, so it is masked.
    expected = (np.log(1 + 3 * np.exp(-5)) + np.log(1 + 2 * np.exp(-5))) / 2
    assert compute_contrastive_loss(
        TorchOps(CPU), vectors, ContrastiveTargets.from_views(views)
    ).item() == pytest.approx(expected, rel=1e-4)


def test_contrastive_loss_increases_subsequence_similarity():
    """Both models sample the same views, so only `contrastive_weight` differs."""
    rng, metadata = np.random.default_rng(0), create_metadata(50, values=50)
    sessions, unseen = Sessions.from_lists(rng.integers(50, size=(800, 4))), rng.integers(50, size=(200, 4))

    def compute_margin(weight):
        source = train_model(create_test_model("cspm", contrastive_weight=weight), sessions, metadata).source
        full, part = (
            source.encode_queries(build_last_click_queries(Sessions.from_lists(views), metadata), metadata)[0]
            for views in (unseen, unseen[:, 1:])
        )
        cosines = full @ part.T / source.settings.scale**2
        return cosines.diagonal().mean() - cosines.mean()

    assert compute_margin(20) > compute_margin(1e-9) + 0.2


def build_last_click_queries(sessions, metadata):
    return Queries(sessions, metadata.item_values[sessions.items], sessions.offsets[1:] - 1)


@pytest.mark.parametrize("change", [{"temporal_mixer": False}, {"feature_mixer": False}])
def test_mixer_ablation_changes_scores(change):
    metadata = create_metadata(50)
    full, ablated = (
        train_model(create_test_model("cspm", **settings), generate_sequential_sessions(300, 50), metadata)
        for settings in ({}, change)
    )
    assert not np.allclose(
        rank_sessions(full, metadata, [[1, 2]]).scores, rank_sessions(ablated, metadata, [[1, 2]]).scores
    )
