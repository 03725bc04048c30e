"""SASRec's encoder (Kang and McAuley, 2018), trained with nextclick's sampled softmax.

nextclick evaluate clicks.parquet --model examples/models/sasrec.py:SASRec
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nextclick import SessionEncoder

MAX_SESSION_LENGTH = 50


class SASRec(SessionEncoder):
    @dataclass
    class Settings:
        layers: int = 2
        heads: int = 2
        dropout: float = 0.2

    def __init__(self, dimensions: int, settings: Settings) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(MAX_SESSION_LENGTH, dimensions))
        self.input_norm, self.output_norm = nn.LayerNorm(dimensions), nn.LayerNorm(dimensions)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                dimensions, settings.heads, dimensions, settings.dropout, batch_first=True, norm_first=True
            )
            for _ in range(settings.layers)
        )

    def forward(self, clicks: Tensor) -> Tensor:
        """Encode `clicks` [sessions, clicks, dimensions] to the same shape. The causal mask hides later clicks."""
        length = clicks.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, clicks.device)
        states = self.input_norm(clicks + self.positions[:length])
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return self.output_norm(states)
