"""Tests GPU training without a GPU, using torch's fake tensors, which track devices and shapes but hold no data."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training import trainer as trainer_module
from tests.online_model.helpers import (
    create_metadata,
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)
from tests.online_model.neural.helpers import create_full_metadata, create_trainer, generate_full_sessions

# The backward pass queries the driver for "cuda" even with fake tensors. "meta" is also a non-host device.
FAKE_DEVICE = torch.device("meta")


class TransferCounter(TorchDispatchMode):
    """Counts cross-device copies, and fails on mixed-device or synchronising operations."""

    def __init__(self):
        super().__init__()
        self.copies, self.types = Counter(), set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        inputs = [
            part for part in torch.utils._pytree.tree_leaves((arguments, keywords)) if torch.is_tensor(part)
        ]
        devices = {tensor.device.type for tensor in inputs}
        assert len(devices) < 2, f"{name} mixes devices"
        if FAKE_DEVICE.type in devices:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
                operation.tags
            ) or (name == "index" and all(tensor.dtype != torch.bool for tensor in inputs[1:])), (
                f"{name} waits for the device"
            )
        result = operation(*arguments, **keywords or {})
        if name == "_to_copy" and result.device.type not in devices:
            self.copies[result.device.type] += 1
        if name in ("exp2_", "exp", "log"):
            self.types.add(result.dtype)
        return result


@pytest.fixture
def use_fake_device(monkeypatch):
    def create_fake_ops(name, seed):
        ops = TorchOps(torch.device("cpu"), seed, torch.bfloat16)
        ops.device = FAKE_DEVICE
        ops.sample_uniform = lambda *shape: torch.rand(shape, device=FAKE_DEVICE)
        ops.sample_integers = lambda end, *shape: torch.randint(end, shape, device=FAKE_DEVICE)
        return ops

    monkeypatch.setattr(trainer_module, "create_ops", create_fake_ops)
    monkeypatch.setattr(FakeTensor, "numpy", lambda tensor: np.zeros(tensor.shape))
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield


@pytest.mark.usefixtures("use_fake_device")
@pytest.mark.parametrize(("architecture", "copies_per_step"), [("cspm", 0), ("fapat", 1)])
def test_training_pass_avoids_synchronisation_and_bounds_transfers(architecture, copies_per_step):
    trainer, metadata = create_trainer(architecture), create_full_metadata()
    with TransferCounter() as transfers:
        losses = trainer.train_windows(
            trainer.replay_buffer.add_sessions(sessions := generate_full_sessions(40)), metadata
        )
    steps = -(-sessions.target_count // 128)
    assert steps > 1
    assert (losses.device, losses.shape) == (FAKE_DEVICE, (sessions.target_count,))
    # Uploads: new clicks, catalogue, sampling probabilities, plan and loss order.
    assert transfers.copies == {FAKE_DEVICE.type: 5 + copies_per_step * steps}
    assert transfers.types == {torch.float32}
    with TransferCounter() as transfers:
        trainer.build_update(np.arange(metadata.item_count), metadata, losses)
    assert transfers.copies == {FAKE_DEVICE.type: 1, "cpu": 1}


@pytest.mark.usefixtures("use_fake_device")
def test_gpu_defaults_increase_replay_negatives_and_step_size():
    trainer, configured = (
        create_trainer(negatives=None, batch_targets=512),
        create_trainer(negatives=64, replay=0),
    )
    assert (trainer.replay, trainer.negatives, configured.replay, configured.negatives) == (4, 8192, 0, 64)
    assert [trainer.compute_step_size(targets) for targets in (100, 2000, 8500, 80_000, 10**7)] == [
        128,
        512,
        1024,
        2048,
        8192,
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["fapat", "cspm"])
def test_gpu_trained_model_serves_on_cpu(name):
    model = train_model(
        create_test_model(name, device="cuda"), generate_sequential_sessions(1500, 100), create_metadata(100)
    )
    assert 12 in rank_sessions(model, create_metadata(100), [[10, 11]], k=3).items[0]
