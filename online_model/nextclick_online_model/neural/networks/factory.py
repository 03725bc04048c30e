"""Creates networks by architecture name."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nextclick_online_model.neural.networks.base import Network
from nextclick_online_model.neural.networks.cspm import Cspm
from nextclick_online_model.neural.networks.fapat import Fapat
from nextclick_online_model.settings import ModelSettings

# "fapat", "cspm", or a factory that takes the dimension count and returns a `SessionEncoder`.
Architecture = str | Callable[[int], Any]


def create_network(architecture: Architecture, settings: ModelSettings, seed: int) -> Network:
    rng = np.random.default_rng(seed)
    if isinstance(architecture, str):
        return {"fapat": Fapat, "cspm": Cspm}[architecture](settings, rng)
    from nextclick_online_model.neural.networks.encoder import EncoderNetwork

    return EncoderNetwork(architecture, settings, rng)
