"""Checks a device's scores against the CPU's, and times training on it while the CPU serves.

It needs only torch, numpy and numba: PYTHONPATH=online_model python -m benchmarks.gpu [--device cpu]
"""

import argparse
import time

import numpy as np
import torch

from benchmarks.common import format_number, print_table
from nextclick_online_model.arrays import compute_offsets
from nextclick_online_model.data.item_metadata import RETRIEVED_PATTERNS, ItemMetadata, PatternTable
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.model import NeuralModel
from nextclick_online_model.neural.training.device_check import find_gpu_problem
from nextclick_online_model.neural.training.plan import StepPlan
from nextclick_online_model.settings import ModelSettings

ITEMS, VALUES = 50_000, 1_000
TOLERANCE = 0.01


def build_item_metadata() -> ItemMetadata:
    """Build items whose values each form a triangle with the next two. A click retrieves the adjacent triangles."""
    nodes = np.full((VALUES, 4), -1, np.int32)
    nodes[:, :3] = (np.arange(VALUES)[:, None] + np.arange(3)) % VALUES
    adjacency = np.zeros((VALUES, 4, 4), np.bool_)
    adjacency[:, :3, :3] = ~np.eye(3, dtype=np.bool_)

    def find_nearest_patterns(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return ((values[..., None] - np.arange(RETRIEVED_PATTERNS)) % VALUES).astype(np.int32)

    patterns = PatternTable(nodes, adjacency, np.full(VALUES, 9, np.int32), 2, find_nearest_patterns)
    return ItemMetadata((np.arange(ITEMS, dtype=np.int32) // (ITEMS // VALUES))[:, None], VALUES, patterns)


def generate_sessions(count: int, random: np.random.Generator) -> Sessions:
    lengths = 1 + random.geometric(0.27, count)
    items = np.repeat(random.integers(ITEMS, size=count), lengths) + random.integers(60, size=lengths.sum())
    return Sessions((items % ITEMS).astype(np.int32), compute_offsets(lengths))


@torch.no_grad()
def compute_max_logit_difference(model: NeuralModel, item_metadata: ItemMetadata) -> float:
    """Return the maximum absolute difference between the training device's logits and the served logits."""
    model.flush_updates(item_metadata)
    trainer, size = model.source.trainer, 128
    plan = StepPlan.from_windows(trainer.replay_buffer.sample_windows(size, trainer.random, 1.0), size)
    (step,) = trainer.iter_steps(plan, item_metadata)
    vectors = trainer.compute_vectors(np.arange(ITEMS), item_metadata)
    clicks = vectors[step.bags[0].indices[: len(step.batch.events), 0]]
    sessions, _ = trainer.network(trainer.ops, clicks, trainer.get_value_embeddings, step.batch)
    served, _ = model.source.encode_queries(
        plan.build_queries(trainer.replay_buffer, item_metadata)[0], item_metadata
    )
    logits = (sessions[:size] @ vectors.T).cpu().numpy()
    return float(np.abs(logits - served[:size] @ model.source.vectors.T).max())


def measure_training(name: str, device: str, count: int) -> list[str]:
    random, item_metadata = np.random.default_rng(0), build_item_metadata()
    model = NeuralModel(ModelSettings(name=name, device=device, replay=0), 0)
    model.learn_sessions(generate_sessions(count // 4, random), item_metadata)
    model.wait_for_training()
    queries, _ = Queries.from_windows(
        generate_sessions(32, random).split_windows(), item_metadata.item_values
    )
    allowed, sessions, response_count = np.ones(ITEMS, np.bool_), generate_sessions(count, random), 0
    model.rank_items(queries, item_metadata, 20, allowed)

    started = time.perf_counter()
    model.learn_sessions(sessions, item_metadata)
    while model.source.is_training:
        response_count += len(model.rank_items(queries, item_metadata, 20, allowed).items)
    model.wait_for_training()
    seconds = time.perf_counter() - started
    if (difference := compute_max_logit_difference(model, item_metadata)) > TOLERANCE:
        raise SystemExit(f"{name}: logits on {device} differ from the CPU's by {difference}")
    return [
        name,
        format_number(sessions.target_count / seconds),
        format_number(response_count / seconds),
        f"{difference:.1e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    device = parser.parse_args().device
    if device == "cuda" and (problem := find_gpu_problem("cspm")):
        raise SystemExit(f"No GPU: {problem}. With --device cpu, the same steps run without one.")
    print_table(
        ["Model", "Trained targets/s", "Answers/s meanwhile", "Largest logit difference"],
        (
            measure_training(name, device, 400_000 if device == "cuda" else 20_000)
            for name in ("fapat", "cspm")
        ),
    )


if __name__ == "__main__":
    main()
