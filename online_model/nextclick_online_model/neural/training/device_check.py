"""Selects the training device. A GPU must first reproduce a training step of the CPU."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from nextclick_online_model.arrays import StateDict, compute_offsets
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Sessions
from nextclick_online_model.neural.networks.factory import Architecture
from nextclick_online_model.neural.ops import device
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training.threads import use_single_thread
from nextclick_online_model.neural.training.trainer import Trainer
from nextclick_online_model.settings import DeviceError, ModelSettings

logger = logging.getLogger(__name__)

_ITEM_COUNT, _VALUE_COUNT, _SESSION_COUNT, _SESSION_LENGTH = 300, 30, 32, 5
# Of a tensor's norm. Gradient products in bfloat16 differ by under 1%.
_TOLERANCE = 0.03


def select_device(architecture: Architecture, settings: ModelSettings) -> ModelSettings:
    """Return `settings` with `device` resolved to "cpu" or "cuda"."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return replace(settings, device="cpu")
    # A plugin's dropout differs between devices, so a built-in network is checked in its place.
    if problem := find_gpu_problem("fapat" if architecture == "fapat" else "cspm"):
        return fall_back_to_cpu(settings, problem)
    return replace(settings, device="cuda")


def fall_back_to_cpu(settings: ModelSettings, problem: str) -> ModelSettings:
    """Return `settings` for the CPU, or raise `DeviceError` if they require the GPU."""
    if settings.device == "cuda":
        raise DeviceError(f"Cannot train on the GPU: {problem}. Set `model.device` to `auto` or `cpu`.")
    logger.warning("Training on the CPU, because the GPU failed: %s.", problem)
    return replace(settings, device="cpu")


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


@cache
def find_gpu_problem(architecture: str) -> str | None:
    """Return why the GPU cannot train `architecture`, or None if its loss and gradients match the CPU's."""
    if not torch.cuda.is_available():
        return "torch sees no CUDA device"
    expected = _run_test_step(architecture, TorchOps(torch.device("cpu")))
    try:
        actual = _run_test_step(architecture, device.create_ops("cuda", 0))
    except Exception as error:  # An unsupported card or driver fails in many ways.
        return summarize_error(error)
    for name, reference in expected.items():
        difference, norm = np.linalg.norm(actual[name] - reference), np.linalg.norm(reference)
        if not difference <= _TOLERANCE * norm + 1e-4:
            return f"in a test step, its {name} differ from the CPU's by {difference:.3g}, at a norm of {norm:.3g}"
    return None


@use_single_thread()
def _run_test_step(architecture: str, ops: TorchOps) -> StateDict:
    """Return the losses, gradients and embedding updates of one step on synthetic sessions."""
    ops.generator = torch.Generator().manual_seed(0)  # Each device type has its own random sequence.
    rng = np.random.default_rng(0)
    values, features = (rng.integers(-1, _VALUE_COUNT, (_ITEM_COUNT, width), np.int32) for width in (2, 4))
    metadata = ItemMetadata(values, _VALUE_COUNT, item_features=features)
    items = rng.integers(_ITEM_COUNT, size=(_SESSION_COUNT, 1)) + rng.integers(
        4, size=(_SESSION_COUNT, _SESSION_LENGTH)
    )
    sessions = Sessions(
        (items % _ITEM_COUNT).astype(np.int32).ravel(),
        compute_offsets(np.full(_SESSION_COUNT, _SESSION_LENGTH)),
    )
    settings = ModelSettings(name=architecture, negatives=128, batch_targets=sessions.target_count)
    trainer = Trainer(architecture, settings, 0, ops=ops)
    trainer.ensure_capacity(metadata)
    before = trainer.get_state_dict()
    losses = trainer.train_windows(trainer.replay_buffer.add_sessions(sessions), metadata)
    after = trainer.get_state_dict()
    return (
        {"losses": ops.download_tensors(losses)[0]}
        | {f"gradients for {name}": mean for name, mean in trainer.get_gradient_means().items()}
        | {f"updates of the {table} table": after[table] - before[table] for table in trainer.tables}
    )
