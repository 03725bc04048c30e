"""Runs gradient steps on the master weights, on a CPU or a GPU."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nextclick_online_model.arrays import Array, StateDict, compute_offsets, expand_ranges, extract_state_dict
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Sessions
from nextclick_online_model.neural.inference.scorer import WeightUpdate
from nextclick_online_model.neural.networks.cspm import Cspm
from nextclick_online_model.neural.networks.embeddings import (
    EmbeddingBag,
    build_item_bags,
    get_embedding_indices,
)
from nextclick_online_model.neural.networks.factory import Architecture, create_network
from nextclick_online_model.neural.ops.device import create_ops
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training.contrastive_loss import compute_contrastive_loss
from nextclick_online_model.neural.training.embedding_table import EmbeddingTable
from nextclick_online_model.neural.training.objective import compute_next_item_loss
from nextclick_online_model.neural.training.optimizer import Adam
from nextclick_online_model.neural.training.plan import StepPlan
from nextclick_online_model.neural.training.replay_buffer import TARGETS, ReplayBuffer
from nextclick_online_model.neural.training.steps import StepBuilder, TrainingStep
from nextclick_online_model.settings import ModelSettings

# Item rows start with a small norm, so that a new item's vector is dominated by its attribute values.
_ITEM_NORM, _VALUE_NORM = 0.1, 0.3
# A GPU has the capacity for more replay and more negatives.
_REPLAY, _NEGATIVES = {"cpu": 2.0, "gpu": 4.0}, {"cpu": 2048, "gpu": 8192}
_CONTRASTIVE_WEIGHT = 0.1
_STEPS_BUILT_AT_ONCE = 16
# The exponent that biases replay sampling towards recent sessions.
_RECENCY = 2.0


class Trainer:
    def __init__(
        self,
        architecture: Architecture,
        settings: ModelSettings,
        seed: int,
        state: StateDict | None = None,
        ops: TorchOps | None = None,
    ) -> None:
        """Without `ops`, `settings.device` must be "cpu" or "cuda"; see `select_device`."""
        self.settings = settings
        self.ops = ops or create_ops(settings.device, seed)
        self._device_type = "cpu" if self.ops.device.type == "cpu" else "gpu"
        self.replay = _REPLAY[self._device_type] if settings.replay is None else settings.replay
        self.negatives = settings.negatives or _NEGATIVES[self._device_type]
        # The contrastive loss costs a quarter of a step, and barely changes a standalone CSPM's accuracy.
        default_weight = 0.0 if settings.name == "hybrid" else _CONTRASTIVE_WEIGHT
        self.contrastive_weight = (
            default_weight if settings.contrastive_weight is None else settings.contrastive_weight
        )
        self.random = np.random.default_rng(seed)
        self.network = create_network(architecture, settings, seed)
        self.tables = {
            "items": EmbeddingTable(self.ops, settings.dimensions, _ITEM_NORM),
            "values": EmbeddingTable(self.ops, settings.dimensions, _VALUE_NORM),
        }
        self.replay_buffer = ReplayBuffer(self.ops, settings.remembered_clicks)
        self._looked_up: list[tuple[list[EmbeddingBag], Tensor]] = []
        if state:
            self.load_state_dict(state)
        else:
            self._load_network(self.network.get_weight_arrays())

    def _load_network(self, weights: StateDict) -> None:
        tensors = (tensor.clone() for tensor in self.ops.upload_arrays(*weights.values()))
        self.network.load_weights(
            {
                name: tensor.requires_grad_(tensor.is_floating_point())
                for name, tensor in zip(weights, tensors, strict=True)
            }
        )
        trained = (weight for weight in self.network.get_weights().values() if weight.requires_grad)
        self._optimizer = Adam(trained, betas=(0.9, 0.99))

    def reset_replay_buffer(self, sessions: Sessions) -> None:
        """Replace the contents of the replay buffer with `sessions`."""
        self.replay_buffer = ReplayBuffer(self.ops, self.settings.remembered_clicks)
        self.replay_buffer.add_sessions(sessions)

    def train_windows(
        self,
        windows: Array,
        metadata: ItemMetadata,
        replay: float = 0.0,
        learning_rate_scale: float = 1.0,
        recency: float = _RECENCY,
    ) -> Tensor:
        """Run one shuffled pass over `windows`, adding `replay` replayed targets per new target.

        `learning_rate_scale` multiplies the learning rates. Return the losses [targets] of `windows`, in input
        order.
        """
        self.ensure_capacity(metadata)
        new = int(windows[:, TARGETS].sum())
        size = self.compute_step_size(new * (1 + replay))
        if replay:
            # Replayed targets fill the steps exactly.
            steps = max(round(new * (1 + replay) / size), -(-new // size))
            windows = np.concatenate(
                [windows, self.replay_buffer.sample_windows(steps * size - new, self.random, recency)]
            )
        order, lengths = self.random.permutation(len(windows)), windows[:, TARGETS]
        with torch.enable_grad(), self.network.create_training_context(self.random):
            losses = [
                self._run_step(step, learning_rate_scale)
                for step in self.iter_steps(StepPlan.from_windows(windows[order], size), metadata)
            ]
        (indices,) = self.ops.upload_arrays(
            np.argsort(expand_ranges(compute_offsets(lengths)[order], lengths[order]))[:new]
        )
        return torch.cat(losses)[indices]

    def compute_step_size(self, targets: float) -> int:
        """Return `batch_targets`, halved up to three times for a short pass, or doubled for a long pass on a GPU."""
        size = self.settings.batch_targets
        doublings = np.log2(targets / size)
        if doublings < 0:
            return max(size >> min(round(-doublings), 3), 2)
        # Small steps underuse a GPU, but a pass needs many steps, so step size and count grow at the same rate.
        return size << int(np.clip(doublings / 2 - 1, 0, 4)) if self._device_type == "gpu" else max(size, 2)

    def iter_steps(self, plan: StepPlan, metadata: ItemMetadata) -> Iterator[TrainingStep]:
        network, ops = self.network, self.ops
        views = isinstance(network, Cspm) and self.contrastive_weight > 0
        builder = StepBuilder(ops, self.settings, self.replay_buffer, metadata, self.negatives, views)
        for part in plan.split_steps(_STEPS_BUILT_AT_ONCE):
            for step, step_plan in zip(builder.build_steps(part), part.split_steps(1), strict=True):
                if network.needs_layout:
                    queries, mined = step_plan.build_queries(self.replay_buffer, metadata)
                    step = step._replace(
                        batch=step.batch._replace(layout=network.build_layout(ops, queries, metadata, mined))
                    )
                yield step

    def _run_step(self, step: TrainingStep, learning_rate_scale: float) -> Tensor:
        ops, settings, size = self.ops, self.settings, len(step.targets.present)
        counts = [len(step.batch.events), size, len(step.targets.negative_weights)]
        clicks, targets, negatives = ops.normalize_rows(self._sum_embeddings(step.bags)).split(counts)
        dropout = ops.sample_uniform(*clicks.shape).ge_(settings.dropout).div_(1 - settings.dropout)
        encoded, session_item_logits = self.network(
            ops, clicks, self.get_value_embeddings, step.batch, dropout
        )
        sessions, views, _ = encoded.tensor_split([size, -1])
        losses = compute_next_item_loss(ops, sessions, session_item_logits, targets, negatives, step.targets)
        total = losses.sum()
        if step.contrast:
            total = total.add(
                compute_contrastive_loss(ops, views, step.contrast), alpha=self.contrastive_weight * size
            )
        total.backward()
        self._optimizer.apply_gradients(settings.learning_rate * learning_rate_scale)
        while self._looked_up:
            bags, sums = self._looked_up.pop()
            assert sums.grad is not None
            for bag in bags:
                self.tables[bag.table].apply_gradients(
                    bag, sums.grad, settings.embedding_rate * learning_rate_scale
                )
        return losses.detach()

    def _sum_embeddings(self, bags: list[EmbeddingBag]) -> Tensor:
        """Return the sums [n, d] of the rows in `bags`.

        With gradients enabled, record the rows for the next update.
        """
        sums = self.tables["items"].weights.new_zeros((len(bags[0].indices), self.settings.dimensions))
        for bag in bags:
            self.tables[bag.table].accumulate_bag(sums, bag)
        if torch.is_grad_enabled():
            self._looked_up.append((bags, sums.requires_grad_()))
        return sums

    def get_value_embeddings(self, indices: Tensor) -> Tensor:
        return self._sum_embeddings(
            [EmbeddingBag("values", indices[:, None], torch.ones_like(indices, dtype=torch.float32))]
        )

    def ensure_capacity(self, metadata: ItemMetadata) -> None:
        self.tables["items"].ensure_capacity(metadata.item_count)
        self.tables["values"].ensure_capacity(metadata.value_count)

    @torch.no_grad()
    def compute_vectors(self, items: Array, metadata: ItemMetadata) -> Tensor:
        self.ensure_capacity(metadata)
        return self.ops.normalize_rows(
            self._sum_embeddings(
                build_item_bags(self.ops, *self.ops.upload_arrays(*get_embedding_indices(items, metadata)))
            )
        )

    def compute_item_vectors(self, items: Array, metadata: ItemMetadata) -> Array:
        return self.ops.download_tensors(self.compute_vectors(items, metadata))[0]

    def build_update(
        self, items: Array, metadata: ItemMetadata, losses: Tensor | None = None
    ) -> WeightUpdate:
        """Download the serving weights, the vectors of `items` and `losses` in one transfer."""
        losses = torch.zeros(0, device=self.ops.device) if losses is None else losses
        fresh, weights = (self.compute_vectors(items, metadata), losses), self.network.get_weights()
        copies = (tensor.detach().clone() for tensor in (self.tables["values"].weights, *weights.values()))
        vectors, each_loss, values, *network = self.ops.download_tensors(*fresh, *copies)
        return WeightUpdate(dict(zip(weights, network, strict=True)), values, items, vectors, each_loss)

    def get_gradient_means(self) -> StateDict:
        """Return Adam's moving average of the gradient of each trainable network weight."""
        state = self._optimizer.gradient_means
        means = {
            name: state[weight] for name, weight in self.network.get_weights().items() if weight in state
        }
        return dict(zip(means, self.ops.download_tensors(*means.values()), strict=True))

    def roll_back_weights(self, network: StateDict, values: Array) -> None:
        """Restore `network` and `values` after a non-finite update."""
        self._load_network(network)
        self.tables["values"].load_weights(values)
        self.tables["items"].weights.nan_to_num_(0, 0, 0)
        self.tables["items"].squares.nan_to_num_(1, 1, 1)

    def get_state_dict(self) -> StateDict:
        items, values = self.tables["items"], self.tables["values"]
        tensors = {"items": items.weights, "item_squares": items.squares}
        tensors |= {"values": values.weights, "value_squares": values.squares}
        tensors |= {f"network.{name}": weight for name, weight in self.network.get_weights().items()}
        copies = self.ops.download_tensors(*(tensor.detach().clone() for tensor in tensors.values()))
        return dict(zip(tensors, copies, strict=True))

    def load_state_dict(self, state: StateDict) -> None:
        self.tables["items"].load_weights(state["items"], state["item_squares"])
        self.tables["values"].load_weights(state["values"], state["value_squares"])
        self._load_network(extract_state_dict(state, "network"))
