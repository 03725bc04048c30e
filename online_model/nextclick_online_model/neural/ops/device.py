"""Creates the tensor operations for a training device."""

import torch

from nextclick_online_model.neural.ops.cpu_ops import CpuOps
from nextclick_online_model.neural.ops.torch_ops import TorchOps


def create_ops(device: str, seed: int) -> TorchOps:
    """`device` is "cpu" or "cuda"."""
    if device == "cpu":
        return CpuOps(torch.device("cpu"), seed)
    is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    return TorchOps(torch.device("cuda"), seed, torch.bfloat16 if is_native else torch.float32)
