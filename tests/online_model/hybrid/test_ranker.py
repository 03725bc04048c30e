import numpy as np
import pytest
import torch

from nextclick_online_model.hybrid.examples import ExampleBuffer, RankerExamples
from nextclick_online_model.hybrid.ranker import PRIOR, PRIOR_SCALE, Ranker

INPUTS = (0, 1, 2, 3, 5, 8)


def create_ranker(rng):
    ranker = Ranker(9, 4, rng)
    state = ranker.get_state_dict()
    weights = {name: rng.normal(0, 0.3, array.shape).astype(np.float32) for name, array in state.items()}
    ranker.load_state_dict(weights | {"steps": state["steps"]})
    return ranker, [torch.tensor(weights[name], requires_grad=True) for name in state if name != "steps"]


def create_examples(rng, width):
    features = rng.normal(size=(8, len(INPUTS), width)).astype(np.float32)
    labels = np.zeros((8, 3, width), np.float32)
    labels[:, 0, 1], labels[:4, 2, 2:4] = 1, 0.3
    return RankerExamples(features, np.arange(width) < rng.integers(5, width, (8, 1)), labels, INPUTS)


def compute_reference_logits(weights, features):
    first, first_bias, second, second_bias, shared, by_goal = weights
    features = torch.from_numpy(features)
    hidden = (second @ (first[:, INPUTS] @ features + first_bias).relu() + second_bias).relu()
    return (shared + by_goal) @ hidden + features[:, PRIOR, None] / PRIOR_SCALE


@pytest.mark.parametrize("width", [16, 100, 200])
def test_logits_match_torch(width):
    rng = np.random.default_rng(0)
    (ranker, weights), examples = create_ranker(rng), create_examples(rng, width)
    expected = compute_reference_logits(weights, examples.features).detach()
    for goal in range(3):
        logits = ranker.score_candidates(examples.features, INPUTS, goal)
        np.testing.assert_allclose(logits, expected[:, goal], atol=1e-4)


def test_sampled_gradients_average_to_autograd_gradients():
    rng = np.random.default_rng(0)
    (ranker, weights), examples = create_ranker(rng), create_examples(rng, 100)
    logits = compute_reference_logits(weights, examples.features)
    log_probabilities = logits.masked_fill(~torch.from_numpy(examples.present)[:, None], -1e4).log_softmax(-1)
    (-(log_probabilities * torch.from_numpy(examples.labels)).sum() / 8).backward()
    samples = [
        np.concatenate([gradient.ravel() for gradient in ranker.compute_gradients(examples, np.arange(8), 8)])
        for _ in range(400)
    ]
    expected = torch.cat([tensor.grad.ravel() for tensor in weights])
    np.testing.assert_allclose(np.mean(samples, axis=0), expected, atol=0.01)


def test_step_with_non_finite_features_is_skipped():
    rng = np.random.default_rng(0)
    (ranker, weights), examples = create_ranker(rng), create_examples(rng, 100)
    examples.features[0, 1, 0] = np.nan
    ranker.train(examples, 8)
    assert ranker.steps == 0
    np.testing.assert_array_equal(ranker.get_state_dict()["0"], weights[0].detach())


def test_example_buffer_keeps_latest_examples_when_inputs_are_added():
    rng = np.random.default_rng(0)
    buffer, (evicted, kept) = ExampleBuffer(8, rng), (create_examples(rng, 16) for _ in range(2))
    buffer.add_examples(evicted._replace(features=evicted.features[:, :2], inputs=(0, 7)))
    buffer.add_examples(kept)
    mixed = buffer.mix_with_samples(kept, 50)
    assert mixed.inputs == (0, 1, 2, 3, 5, 7, 8)
    distances = np.abs(mixed.features[8:, None] - mixed.features[:8]).max(axis=(2, 3))
    assert distances.min(axis=1).max() < 0.001
