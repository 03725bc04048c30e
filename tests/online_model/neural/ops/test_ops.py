"""Tests that the numpy, CPU and torch back ends compute the same networks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nextclick_online_model.neural.inference.scorer import NetworkScorer
from nextclick_online_model.neural.networks.batch import GAP_BUCKETS
from nextclick_online_model.neural.ops.cpu_ops import CpuOps
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training import trainer as trainer_module
from tests.online_model.neural.helpers import (
    ITEMS,
    Gru,
    build_steps,
    create_full_metadata,
    create_trainer,
    generate_full_sessions,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("architecture", "attributes"),
    [("fapat", 0), ("fapat", 1), ("fapat", 2), ("cspm", 0), ("cspm", 2), (Gru, 2)],
)
def test_numpy_logits_match_torch(architecture, attributes):
    metadata, trainer = create_full_metadata(attributes), create_trainer(architecture, learning_rate=0.02)
    trainer.train_windows(trainer.replay_buffer.add_sessions(generate_full_sessions(200)), metadata)
    scorer = NetworkScorer(architecture, trainer.settings)
    scorer.apply_update(trainer.build_update(np.arange(ITEMS), metadata))
    if architecture is Gru:
        trainer.network.module.eval()
    plan, steps = build_steps(trainer, generate_full_sessions(60, seed=1), metadata)
    for step_plan, step in zip(plan.split_steps(1), steps[:-1], strict=False):
        queries, _ = step_plan.build_queries(trainer.replay_buffer, metadata)
        served, served_own = encode_with_scorer(
            scorer, queries, step.batch.events[: plan.size].numpy(), metadata
        )
        with torch.no_grad():
            clicks = trainer.compute_vectors(np.arange(ITEMS), metadata)[queries.sessions.items[:-1]]
            clicks = torch.nn.functional.pad(clicks, (0, 0, 0, len(step.batch.events) - plan.size))
            trained, own = trainer.network(trainer.ops, clicks, trainer.get_value_embeddings, step.batch)
        np.testing.assert_allclose(trained[: plan.size], served, atol=1e-3)
        listed = step.batch.session_items[: len(served_own)] >= 0
        np.testing.assert_allclose(own[: len(served_own)][listed], served_own[listed], atol=1e-3)


def encode_with_scorer(scorer, queries, events, metadata):
    """Encode `queries` with `scorer`, using event types and times that produce the codes in `events`."""
    sessions = queries.sessions.select_rows(np.arange(len(queries.sessions) - 1))
    times = np.array([0, 1, 3, 10, 30, 90, 300, 900])[events % GAP_BUCKETS].cumsum() * 1000
    sessions = replace(sessions, types=(events // GAP_BUCKETS).astype(np.uint8), times=times)
    query_arrays = replace(
        queries, sessions=sessions, values=queries.values[:-1], positions=queries.positions[:-1]
    )
    vectors, _, session_item_logits = scorer.encode_queries(query_arrays, metadata)
    return vectors, session_item_logits


@pytest.mark.parametrize(("architecture", "attributes"), [("fapat", 2), ("cspm", 0)])
@pytest.mark.parametrize(
    ("ops", "tolerance"), [((TorchOps, torch.float32), 1e-3), ((TorchOps, torch.bfloat16), 0.05)]
)
def test_backends_produce_equal_updates(monkeypatch, architecture, attributes, ops, tolerance):
    # The CPU's sparse gradient is random, and has a test of its own.
    monkeypatch.setattr(CpuOps, "compute_partition", TorchOps.compute_partition)

    def train_with_backend(kind, *options):
        monkeypatch.setattr(trainer_module, "create_ops", lambda device, seed: kind(CPU, seed, *options))
        trainer, metadata = create_trainer(architecture), create_full_metadata(attributes)
        losses = trainer.train_windows(
            trainer.replay_buffer.add_sessions(generate_full_sessions(100)), metadata
        )
        return trainer.build_update(np.arange(ITEMS), metadata, losses)

    one, other = train_with_backend(CpuOps), train_with_backend(*ops)
    for part in ("losses", "vectors", "values"):
        np.testing.assert_allclose(getattr(one, part), getattr(other, part), atol=tolerance, rtol=tolerance)


def test_dense_partition_function_matches_reference():
    torch.manual_seed(0)
    sessions, vectors = (torch.randn(rows, 8, requires_grad=True) for rows in (5, 7))
    weights, absent = torch.rand(7), (torch.tensor([0, 3, 3]), torch.tensor([2, 2, 6]))
    plain = ((sessions @ vectors.T).index_put(absent, torch.tensor(-1e4)).exp() * weights).sum(1)
    fused = TorchOps(CPU).compute_partition(sessions, vectors, weights, absent)
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(mass.log().sum(), (sessions, vectors)) for mass in (fused, plain)]
    torch.testing.assert_close(*gradients)
    in_bf16 = TorchOps(CPU, 0, torch.bfloat16).compute_partition(sessions, vectors, weights, absent)
    assert torch.equal(in_bf16, fused)


@pytest.mark.parametrize(("session_count", "negative_count"), [(5, 7), (20, 150), (70, 2100)])
def test_sparse_partition_has_exact_sums_and_unbiased_gradients(session_count, negative_count):
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(rows, 8, generator=generator).requires_grad_() for rows in (session_count, negative_count)
    ]
    weights, excluded = (
        torch.rand(negative_count, generator=generator),
        (torch.tensor([4, 0, 4]), torch.tensor([2, 2, 6])),
    )

    def compute_sums_and_gradient(ops):
        sums = ops.compute_partition(*inputs, weights, excluded)
        return sums.detach(), torch.cat(torch.autograd.grad(sums.log().sum(), inputs))

    expected_sums, expected_gradient = compute_sums_and_gradient(TorchOps(CPU))
    ops = CpuOps(CPU)
    sums, gradients = zip(*(compute_sums_and_gradient(ops) for _ in range(400)), strict=True)
    torch.testing.assert_close(sums[0], expected_sums, rtol=1e-4, atol=0)
    assert (torch.stack(gradients).mean(0) - expected_gradient).norm() < 0.02 * expected_gradient.norm()
