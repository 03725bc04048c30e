"""Tests a torch module as a model."""

import numpy as np
import pytest
import torch
from torch import nn

from nextclick_online_model.neural.model import NeuralModel
from nextclick_online_model.neural.networks.encoder import SessionEncoder
from nextclick_online_model.settings import ModelSettings
from tests.online_model.helpers import (
    create_metadata,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)
from tests.online_model.neural.helpers import Gru

METADATA = create_metadata(100)
SESSIONS = [[3], [7, 8, 9], list(range(20, 30)), list(range(40, 90))]


class MaskedAttentionEncoder(SessionEncoder):
    """Has state that model files cannot store directly: an infinite buffer, an integer scalar and tied weights."""

    def __init__(self, dimensions, settings=None):
        super().__init__()
        self.register_buffer("mask", torch.full((50, 50), -torch.inf).triu(1))
        self.register_buffer("calls", torch.tensor(0))
        self.query = self.key = nn.Linear(dimensions, 8)

    def forward(self, clicks):
        self.calls += self.training
        logits = self.query(clicks) @ self.key(clicks).mT + self.mask[: clicks.shape[1], : clicks.shape[1]]
        return clicks + logits.softmax(-1) @ clicks


def create_encoder_model(encoder):
    return NeuralModel(
        ModelSettings(dimensions=32, negatives=128, batch_targets=128, device="cpu"), 0, encoder
    )


@pytest.fixture(scope="module", params=[Gru, MaskedAttentionEncoder])
def train_encoder(request):
    return request.param, train_model(
        create_encoder_model(request.param), generate_sequential_sessions(800, 100), METADATA
    )


def test_encoder_predicts_next_item(train_encoder):
    ranking = rank_sessions(train_encoder[1], METADATA, [[item, item + 1] for item in range(90)], k=3)
    assert (ranking.find_ranks(np.arange(2, 92)) > 0).mean() > 0.9


def test_encoder_scores_are_invariant_to_batching_and_restore(train_encoder):
    encoder, model = train_encoder
    state = {name: np.ascontiguousarray(array) for name, array in model.get_state_dict().items()}
    assert all(np.isfinite(array).all() for array in state.values())
    (restored := create_encoder_model(encoder)).load_state_dict(state, METADATA)
    alone = [rank_sessions(restored, METADATA, [session]).scores[0] for session in SESSIONS]
    np.testing.assert_allclose(alone, rank_sessions(model, METADATA, SESSIONS).scores, atol=1e-5)
    assert not np.allclose(
        rank_sessions(
            train_model(restored, generate_sequential_sessions(50, 100), METADATA), METADATA, SESSIONS
        ).scores,
        alone,
    )


def test_encoder_dropout_is_seeded_and_preserves_global_rng():
    def compute_scores(host_seed):
        before = torch.manual_seed(host_seed).get_state()
        model = train_model(create_encoder_model(Gru), generate_sequential_sessions(150, 100), METADATA)
        assert torch.equal(torch.get_rng_state(), before)
        return rank_sessions(model, METADATA, SESSIONS).scores

    np.testing.assert_array_equal(compute_scores(1), compute_scores(2))


def test_encoder_rejects_mismatched_weights(train_encoder):
    encoder, model = train_encoder
    with pytest.raises(ValueError, match="stored weights do not fit"):
        create_encoder_model(MaskedAttentionEncoder if encoder is Gru else Gru).load_state_dict(
            model.get_state_dict(), METADATA
        )


def test_encoder_reports_wrong_output_shape():
    class LastOnly(Gru):
        def forward(self, clicks):
            return super().forward(clicks)[:, -1]

    with pytest.raises(
        ValueError, match=r"LastOnly\.forward must return a tensor with a state for each click"
    ):
        train_model(create_encoder_model(LastOnly), generate_sequential_sessions(150, 100), METADATA)


class BidirectionalGru(SessionEncoder):
    def __init__(self, dimensions, settings=None):
        super().__init__()
        self.gru = nn.GRU(dimensions, dimensions // 2, batch_first=True, bidirectional=True)

    def forward(self, clicks):
        return self.gru(clicks)[0]


class TimeMajorGru(BidirectionalGru):
    def __init__(self, dimensions, settings=None):
        super().__init__(dimensions)
        self.gru = nn.GRU(dimensions, dimensions)


class GatedLookahead(SessionEncoder):
    """Is causal until training moves `gate` from zero."""

    def __init__(self, dimensions, settings=None):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(dimensions))

    def forward(self, clicks):
        return clicks + self.gate * nn.functional.pad(clicks[:, 1:], (0, 0, 0, 1))


@pytest.mark.parametrize("encoder", [BidirectionalGru, TimeMajorGru])
def test_non_causal_encoder_is_rejected_when_loaded(encoder):
    with pytest.raises(ValueError, match=f"{encoder.__name__} is not causal"):
        create_encoder_model(encoder)


def test_encoder_that_learns_to_look_ahead_is_rejected():
    model = create_encoder_model(GatedLookahead)
    with pytest.raises(ValueError, match="GatedLookahead is not causal"):
        train_model(model, generate_sequential_sessions(150, 100), METADATA)
