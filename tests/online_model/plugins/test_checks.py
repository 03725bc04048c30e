import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from nextclick_online_model.neural.networks.encoder import SessionEncoder
from nextclick_online_model.plugins.checks import check_model
from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.plugins.session_model import SessionModel

EXAMPLES = Path(__file__).parents[3] / "examples" / "models"


class CountingModel(SessionModel):
    def __init__(self, settings=None, seed=0):
        super().__init__(settings, seed)
        self.counts = defaultdict(Counter)

    def learn(self, session):
        self.counts[session[0]].update(session[1:])

    def scores(self, session):
        return self.counts.get(session[-1], {})


class MutatingModel(CountingModel):
    def scores(self, session):
        return self.counts[session[-1]]


class UnknownItemFailingModel(CountingModel):
    def scores(self, session):
        return dict(self.counts)[session[-1]] if self.counts else {}


class NoRestoreModel(CountingModel):
    def restore(self, data):
        pass


class UnseededModel(CountingModel):
    def learn(self, session):
        self.counts[session[0]][session[1]] += random.random()


class NonCausalEncoder(SessionEncoder):
    def __init__(self, dimensions, settings):
        super().__init__()
        self.mix = torch.nn.Linear(dimensions, dimensions)

    def forward(self, clicks):
        return self.mix(clicks.sum(1, keepdim=True) + clicks)


@pytest.mark.parametrize(
    "name", ["markov.py:Markov", "funk_mf.py:FunkMF", "gru4rec.py:GRU4Rec", "sasrec.py:SASRec"]
)
def test_example_models_are_short_and_pass_checks(name):
    assert len((EXAMPLES / name.partition(":")[0]).read_text().splitlines()) < 60
    check_model(str(EXAMPLES / name))


@pytest.mark.parametrize("name", ["hybrid", "fapat", "cspm", "neighbours", "repeat", "popular"])
def test_builtin_models_pass_checks(name):
    check_model(name)


@pytest.mark.parametrize(
    ("model", "check"),
    [
        (MutatingModel, "scoring_preserves_state"),
        (UnknownItemFailingModel, "unknown_item_is_handled"),
        (NoRestoreModel, "state_round_trip"),
        (UnseededModel, "seed_determinism"),
        (NonCausalEncoder, "is refused: .* depend on later clicks"),
    ],
)
def test_check_model_names_failed_check(model, check):
    with pytest.raises(AssertionError, match=check):
        check_model(model)


def test_attribute_round_trip_preserves_types():
    def build_model():
        model = CountingModel()
        model.nested = defaultdict(lambda: defaultdict(list))
        model.generators = np.random.default_rng(0)
        return model

    model, restored = build_model(), build_model()
    model.learn(["007", "7"])
    model.nested["a", 1][2.5].append({None, b"\xff"})
    model.later = [deque([1], 3), (Counter("aab"), {"list": "tuple"}), float("inf")]
    model.weights = model.generators.random((2, 3), np.float32)
    restored.restore(model.dump())
    for name in ("counts", "nested", "later", "weights"):
        np.testing.assert_equal(getattr(restored, name), getattr(model, name))
    assert restored.later[0].maxlen == 3 and restored.nested["a", 1]["new"] == []
    assert restored.generators.random() == model.generators.random()


@pytest.mark.parametrize(
    "value", [torch.ones(2), torch.nn.Linear(2, 2), {"a": defaultdict(int)}, [CountingModel()]]
)
def test_dump_rejects_unrestorable_attribute(value):
    model = CountingModel()
    model.held = value
    with pytest.raises(PluginError, match=r"CountingModel\.held.*`dump` and `restore`"):
        model.dump()
