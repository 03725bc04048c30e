"""GRU4Rec's encoder (Hidasi and others, 2016), trained with nextclick's sampled softmax.

nextclick evaluate clicks.parquet --model examples/models/gru4rec.py:GRU4Rec
"""

from dataclasses import dataclass

from torch import Tensor, nn

from nextclick import SessionEncoder


class GRU4Rec(SessionEncoder):
    @dataclass
    class Settings:
        hidden: int = 100
        layers: int = 1

    def __init__(self, dimensions: int, settings: Settings) -> None:
        super().__init__()
        self.gru = nn.GRU(dimensions, settings.hidden, settings.layers, batch_first=True)
        self.output = nn.Linear(settings.hidden, dimensions)

    def forward(self, clicks: Tensor) -> Tensor:
        """Map `clicks` [sessions, clicks, dimensions] to the session's hidden state at each click, in the same
        shape.
        """
        states, _ = self.gru(clicks)
        return self.output(states)
