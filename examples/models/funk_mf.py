"""River's matrix factorization as a next-item model.

nextclick evaluate clicks.parquet --model examples/models/funk_mf.py:FunkMF
"""

from dataclasses import dataclass

from river import optim, reco

from nextclick import RiverModel


class FunkMF(RiverModel):
    @dataclass
    class Settings:
        factors: int = 16
        rate: float = 0.1

    def build(self) -> reco.FunkMF:
        return reco.FunkMF(self.settings.factors, optim.SGD(self.settings.rate), seed=self.seed)
