"""Models stored by earlier releases must open, and give the lists that those releases gave."""

import gzip
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from nextclick.learning.training import TrainingStage
from nextclick.versions.serving_model import ServingModel
from nextclick.versions.version import ModelVersion
from nextclick_streams.events import Context
from tests.app.versions.harness import TrainingHarness

RELEASED = Path(__file__).parents[2] / "released" / "version"
FORMAT_2 = gzip.decompress((RELEASED / "format-2.safetensors.gz").read_bytes())


def load_resaved_checkpoint(data, settings):
    return ModelVersion.from_bytes(ModelVersion.from_bytes(data, settings).to_bytes(), settings)


def load_republished_model(data, settings):
    return ServingModel.from_bytes(ModelVersion.from_bytes(data, settings).to_serving_bytes(), settings)


LOADERS = [ServingModel.from_bytes, load_resaved_checkpoint, load_republished_model]


@pytest.mark.parametrize("load_model", LOADERS)
def test_format_2_version_reproduces_rankings(load_model):
    expected = json.loads((RELEASED / "format-2.json").read_text())
    harness = TrainingHarness("hybrid", expected["items"])
    model = load_model(FORMAT_2, harness.settings)
    model.sync_catalog(harness.catalog)
    for case in expected["cases"]:
        context = msgspec.convert(case["context"], Context)
        found = model.rank_items([context], 10, harness.catalog, kind=case["kind"], goal=case["goal"])
        assert (found.ids[0].tolist(), found.reasons[0].tolist()) == (case["ids"], case["reasons"]), case
        np.testing.assert_allclose(found.scores[0], case["scores"], atol=1e-4)


@pytest.mark.parametrize("load_model", LOADERS)
def test_format_1_version_reproduces_rankings(load_model):
    expected = json.loads((RELEASED / "answers.json").read_text())
    harness = TrainingHarness("hybrid", expected["items"])
    harness.version = load_model((RELEASED / "hybrid.safetensors").read_bytes(), harness.settings)
    for session, ids, scores in expected["answers"]:
        assert harness.rank_item_ids(session, k=10) == ids
        found = harness.version.rank_items([harness.make_context(session)], 10, harness.catalog)
        np.testing.assert_allclose(found.scores[0], scores, atol=1e-4)


@pytest.mark.parametrize("data", [(RELEASED / "hybrid.safetensors").read_bytes(), FORMAT_2], ids=["1", "2"])
def test_earlier_format_resumes_training(data):
    harness = TrainingHarness("hybrid")
    version = ModelVersion.from_bytes(data, harness.settings)
    harness.training = TrainingStage(harness.settings, harness.catalog, None, version)
    assert "i40" in harness.learn_sessions([["i3", "i40"]] * 200).reload_version().rank_item_ids(["i3"], k=2)
