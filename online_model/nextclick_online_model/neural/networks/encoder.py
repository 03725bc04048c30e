"""Adapts a torch module that encodes sessions to the shared training and inference code."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from nextclick_online_model.arrays import StateDict, expand_ranges, extract_state_dict, prefix_state_dicts
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.networks.base import Network
from nextclick_online_model.neural.networks.batch import NetworkBatch
from nextclick_online_model.neural.networks.causality import require_causal_encoder
from nextclick_online_model.neural.networks.embeddings import EmbeddingLookup
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import TensorLike
from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.settings import CONTEXT, ModelSettings

# Sessions are bucketed by these lengths, so that one long session does not increase the padding of all others.
_PADDED_LENGTHS = (4, 12, CONTEXT)
_GLOBAL_RNG_LOCK = threading.RLock()


class SessionEncoder(nn.Module):
    """Base class of a custom session encoder. An optional nested dataclass `Settings` declares its settings."""

    def __init__(self, dimensions: int = 0, settings: Any = None) -> None:
        super().__init__()

    def forward(self, clicks: Tensor) -> Tensor:
        """Map item vectors `clicks` [sessions, length, dimensions] to one state per click, of the same shape.

        Each state scores the next item, so it must not depend on later clicks. Sessions have at most 50 clicks
        and are right-padded with zeros.
        """
        raise NotImplementedError


class _Padding(NamedTuple):
    """Each of `groups` holds click indices [sessions, length].

    `flat_indices` locates each click in the flattened groups.
    """

    groups: list[TensorLike]
    flat_indices: TensorLike


class EncoderNetwork(Network):
    needs_layout = True

    def __init__(
        self, create_module: Callable[[int], nn.Module], settings: ModelSettings, rng: Generator
    ) -> None:
        super().__init__(settings, rng)
        with _seed_global_rng(rng):
            self.module = create_module(settings.dimensions).eval()
        self._require_causality()
        # A non-finite buffer, such as an attention mask, is a constant, and model files reject non-finite values.
        self._stored = tuple(
            name for name, value in self.module.state_dict().items() if value.isfinite().all()
        )

    def get_weights(self) -> dict[str, TensorLike]:
        tensors = self.module.state_dict(keep_vars=True)
        return super().get_weights() | prefix_state_dicts(
            module={name: tensors[name] for name in self._stored}
        )

    def get_weight_arrays(self) -> StateDict:
        return {
            name: torch.as_tensor(value).detach().numpy().copy() for name, value in self.get_weights().items()
        }

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, TensorLike]) -> None:
        super().load_weights(weights)
        if isinstance(self.events, Tensor):
            self.module.to(self.events.device).train()
        given, tensors = extract_state_dict(dict(weights), "module"), self.module.state_dict()
        if {name: np.prod(array.shape) for name, array in given.items()} != {
            name: tensors[name].numel() for name in self._stored
        }:
            raise PluginError(
                f"The stored weights do not fit {type(self.module).__name__}: its layers or their sizes have changed. "
                "Go back to the code and settings that trained them, or start a new state directory."
            )
        for name, value in given.items():
            tensor = value if isinstance(value, Tensor) else torch.tensor(value)
            tensors[name].copy_(tensor.reshape(tensors[name].shape))
        if not self.module.training:
            # Training can open a path that started at zero, so check all weights that will serve.
            self._require_causality()

    def build_layout(
        self, ops: Ops, queries: Queries, metadata: ItemMetadata, mined: Sessions | None = None
    ) -> _Padding:
        starts, lengths = queries.sessions.offsets[:-1], queries.sessions.lengths
        buckets, clicks = np.searchsorted(_PADDED_LENGTHS, lengths), len(queries.sessions.items)
        groups, indices, used = [], np.empty(clicks, np.int64), 0
        for bucket in np.unique(buckets):
            first, length = starts[buckets == bucket], lengths[buckets == bucket]
            columns = np.arange(length.max())
            present = columns < length[:, None]
            groups.append(np.where(present, first[:, None] + columns, clicks))
            indices[expand_ranges(first, length)] = used + np.flatnonzero(present)
            used += present.size
        *groups, indices = ops.upload_arrays(*groups, indices)
        return _Padding(groups, indices)

    def encode_clicks(
        self, ops: Ops, clicks: TensorLike, values: EmbeddingLookup, batch: NetworkBatch
    ) -> tuple[TensorLike, TensorLike]:
        states: TensorLike
        if isinstance(clicks, Tensor):
            states = self._run_module(clicks, batch.layout)
        else:
            with torch.no_grad():
                states = self._run_module(torch.from_numpy(clicks), batch.layout).numpy()
        states = ops.gather_rows(states, batch.layout.flat_indices)
        return ops.gather_rows(states, batch.positions), states

    def _run_module(self, clicks: Tensor, padding: _Padding) -> Tensor:
        rows, outputs = nn.functional.pad(clicks, (0, 0, 0, 1)), []
        for group in padding.groups:
            outputs.append(
                self._encode_padded(nn.functional.embedding(torch.as_tensor(group), rows)).flatten(0, 1)
            )
        return torch.cat(outputs)

    def _encode_padded(self, inputs: Tensor) -> Tensor:
        states = self.module(inputs)
        if not isinstance(states, Tensor) or states.shape != inputs.shape:
            found = f"shape {list(states.shape)}" if isinstance(states, Tensor) else type(states).__name__
            raise PluginError(
                f"{type(self.module).__name__}.forward must return a tensor with a state for each click, "
                f"of shape {list(inputs.shape)}; it returned {found}."
            )
        return states

    def _require_causality(self) -> None:
        require_causal_encoder(self._encode_padded, type(self.module).__name__, self.settings.dimensions)

    def create_training_context(self, rng: Generator) -> AbstractContextManager[None]:
        return _seed_global_rng(rng)


@contextmanager
def _seed_global_rng(rng: Generator) -> Iterator[None]:
    """Seed torch's global generators from `rng`, and restore them on exit.

    Modules use them for weights and dropout.
    """
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(devices):
        seed = int(rng.integers(2**63))
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[device] for device in devices),
        ):
            generator.manual_seed(seed)
        yield
