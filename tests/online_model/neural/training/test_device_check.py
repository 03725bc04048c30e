"""Tests the GPU's self-check and the fallback to the CPU. The GPU's operations run on the CPU, with injected faults."""

import numpy as np
import pytest
import torch

from nextclick_online_model.neural.ops import device
from nextclick_online_model.neural.ops.cpu_ops import CpuOps
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training import trainer
from nextclick_online_model.neural.training.device_check import find_gpu_problem, select_device
from nextclick_online_model.settings import DeviceError, ModelSettings
from tests.online_model.helpers import (
    create_metadata,
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)

METADATA = create_metadata(100)


@pytest.fixture
def gpu_ops(monkeypatch):
    class MockGpuOps(TorchOps):
        pass

    def create_ops(name, seed):
        cpu = torch.device("cpu")
        return CpuOps(cpu, seed) if name == "cpu" else MockGpuOps(cpu, seed, torch.bfloat16)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for module in (device, trainer):
        monkeypatch.setattr(module, "create_ops", create_ops)
    find_gpu_problem.cache_clear()
    yield MockGpuOps
    find_gpu_problem.cache_clear()


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.\nDetails follow.")


def compute_hit_rate(model):
    ranking = rank_sessions(model, METADATA, [[item, item + 1] for item in range(90)], k=3)
    return (ranking.find_ranks(np.arange(2, 92)) > 0).mean()


@pytest.mark.usefixtures("gpu_ops")
@pytest.mark.parametrize("architecture", ["cspm", "fapat"])
def test_auto_selects_gpu_that_matches_cpu(architecture):
    assert select_device(architecture, ModelSettings()).device == "cuda"


@pytest.mark.parametrize(
    ("operation", "fault", "message"),
    [
        ("upload_arrays", raise_out_of_memory, "OutOfMemoryError: CUDA out of memory"),
        ("compute_partition", lambda *arguments: 2 * TorchOps.compute_partition(*arguments), "losses differ"),
        ("apply_silu", lambda ops, values: values * torch.nan, "losses differ"),
        ("apply_relu", lambda ops, values: values.relu() + values - values.detach(), "gradients for"),
        ("apply_adagrad", lambda *arguments: None, "updates of the items table"),
    ],
)
def test_faulty_gpu_falls_back_with_auto_and_raises_with_cuda(gpu_ops, caplog, operation, fault, message):
    setattr(gpu_ops, operation, fault)
    assert select_device("cspm", ModelSettings()).device == "cpu"
    assert message in caplog.text
    with pytest.raises(DeviceError, match=rf"{message}.*Set `model\.device`"):
        select_device("cspm", ModelSettings(device="cuda"))


@pytest.mark.parametrize("operation", ["apply_adagrad", "upload_arrays", "download_tensors"])
@pytest.mark.parametrize("next_call", ["learn", "flush", "save"])
def test_later_gpu_error_continues_on_cpu_from_last_good_weights(gpu_ops, caplog, operation, next_call):
    model = train_model(
        create_test_model("cspm", device="auto"), generate_sequential_sessions(500, 100), METADATA
    )
    assert isinstance(model.source.trainer.ops, gpu_ops) and compute_hit_rate(model) > 0.9
    setattr(gpu_ops, operation, raise_out_of_memory)
    model.learn_sessions(generate_sequential_sessions(20, 100), METADATA)
    if next_call == "learn":
        model.learn_sessions(generate_sequential_sessions(20, 100), METADATA)
    elif next_call == "save":
        assert "neural.items" in model.get_state_dict()
    model.flush_updates(METADATA)
    assert isinstance(model.source.trainer.ops, CpuOps) and compute_hit_rate(model) > 0.9
    assert caplog.text.count("Training on the CPU") == 1


def test_later_gpu_error_raises_with_cuda(gpu_ops):
    model = train_model(
        create_test_model("cspm", device="cuda"), generate_sequential_sessions(150, 100), METADATA
    )
    gpu_ops.apply_adagrad = raise_out_of_memory
    with pytest.raises(DeviceError, match="out of memory"):
        train_model(model, generate_sequential_sessions(20, 100), METADATA)


def test_gpu_error_during_offline_fit_continues_on_cpu(gpu_ops):
    assert find_gpu_problem("cspm") is None
    gpu_ops.apply_adagrad = raise_out_of_memory
    model = create_test_model("cspm", device="auto")
    model.fit(*generate_sequential_sessions(600, 100).split_by_fraction(0.9), METADATA, lambda message: None)
    assert isinstance(model.source.trainer.ops, CpuOps) and compute_hit_rate(model) > 0.9
