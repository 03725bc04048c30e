"""Tests of publishing, mapping and recovering the model that answers requests."""

import mmap
import subprocess
import sys

import numpy as np
import pytest

from nextclick.catalog.catalog import Catalog
from nextclick.learning.mining import MiningStage
from nextclick.learning.publisher import VersionPublisher
from nextclick.learning.training import TrainingStage
from nextclick.roles.learner import Learner
from nextclick.settings import load_settings
from nextclick.versions import codec
from nextclick.versions.codec import CorruptVersionError
from nextclick.versions.files import DirectoryVersionStore
from nextclick.versions.serving_model import ServingModel
from nextclick.versions.version import ModelVersion
from nextclick_online_model.data.popularity import Popularity
from nextclick_streams.errors import UserError
from nextclick_streams.events import Context
from tests.app.versions.harness import TrainingHarness
from tests.app.versions.test_released import FORMAT_2

ITEMS = {f"i{n}": {"category": f"c{n % 4}", "title": f"w{n % 5} x{n % 7} y{n % 9}"} for n in range(200)}
CONTEXTS = [Context(items=("i1",)), Context(items=("i7", "unlisted", "i150")), Context()]


def create_trained_harness():
    sessions = [[f"i{n % 90}", f"i{(n + 1) % 90}", f"i{(n + 5) % 90}"] for n in range(400)]
    return TrainingHarness("hybrid", ITEMS).learn_sessions(sessions)


@pytest.fixture(scope="module")
def trained():
    return create_trained_harness()


def publish_version(directory, version):
    store = DirectoryVersionStore(directory)
    store.write_model_file(version.number, version.to_bytes())
    store.publish_model(version, 0)
    return store


def assert_equal_rankings(model, expected_model, catalog):
    for kind in ("next", "similar", "together", "bestsellers"):
        found, expected = (
            each.rank_items(CONTEXTS, 30, catalog, kind=kind) for each in (model, expected_model)
        )
        assert (found.ids.tolist(), found.reasons.tolist()) == (
            expected.ids.tolist(),
            expected.reasons.tolist(),
        )
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and isinstance(array.obj, mmap.mmap)


def test_published_model_is_mapped_and_has_no_training_state(trained, tmp_path, monkeypatch):
    store = publish_version(tmp_path, trained.version)
    monkeypatch.delattr(Popularity, "rebuild_lists")
    model = store.load_serving_model(trained.settings)
    assert_equal_rankings(model, trained.version, trained.catalog)
    assert all(
        map(is_mapped, (model.model.network.vectors, model.model.log.clicks, model.vocabulary.item_values))
    )
    _, state = codec.decode_version(store.get_serving_path(0).read_bytes())
    assert not [name for name in state if name.endswith(("squares", "neural.items", "last_seen"))]
    with pytest.raises(CorruptVersionError, match="no training state"):
        ModelVersion.from_bytes(store.get_serving_path(0).read_bytes(), trained.settings)
    assert_equal_rankings(store.load_latest_valid(trained.settings, 0), trained.version, trained.catalog)


def test_learner_resumes_from_checkpoint_with_stored_indexes(trained, tmp_path):
    harness = TrainingHarness("hybrid", ITEMS)
    harness.training.version = publish_version(tmp_path, trained.version).load_latest_valid(
        harness.settings, 0
    )
    assert "i199" in harness.learn_sessions([["i3", "i199"]] * 200).reload_version().rank_item_ids(
        ["i3"], k=2
    )


@pytest.mark.parametrize("new_count", [3, 300], ids=["within spare rows", "beyond spare rows"])
def test_new_items_stay_in_private_overlay(trained, tmp_path, new_count):
    store = publish_version(tmp_path, trained.version)
    data = store.get_serving_path(0).read_bytes()
    harness, other = TrainingHarness("hybrid", ITEMS), store.load_serving_model(trained.settings)
    harness.version = store.load_serving_model(trained.settings)
    harness.upsert_catalog_items(
        {f"new{n}": {"category": "c1", "title": f"kayak paddle z{n}"} for n in range(new_count)}
    )
    assert harness.rank_item_ids(["new0"], kind="similar", k=1)[0].startswith("new")
    assert is_mapped(harness.version.model.network.vectors) == (new_count == 3)
    assert store.get_serving_path(0).read_bytes() == data and "new0" not in other.item_indices
    assert_equal_rankings(other, trained.version, trained.catalog)


def test_serving_does_not_import_torch(trained, tmp_path):
    publish_version(tmp_path, trained.version)
    script = """
import pathlib, sys
from nextclick.catalog.catalog import Catalog
from nextclick.settings import load_settings
from nextclick.versions.files import DirectoryVersionStore
from nextclick_streams.events import CatalogEntry, Context

store, catalog = DirectoryVersionStore(pathlib.Path(sys.argv[1])), Catalog()
store.read_manifest()
model = store.load_serving_model(load_settings())
catalog.upsert_entries([CatalogEntry("new", {"category": "c1"})])
model.sync_catalog(catalog)
assert "i2" in model.rank_items([Context(items=("new", "i1"))], 5, catalog).ids and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_publishing_does_not_flush_the_model_in_training():
    harness = TrainingHarness().learn_sessions([[f"i{n}"] for n in range(100)])
    harness.training.learn_sessions([harness.make_session(["i50"])] * 3)
    before = harness.rank_item_ids()
    published = ServingModel.from_bytes(harness.version.to_serving_bytes(), harness.settings)
    assert harness.rank_item_ids() == before and before[0] != "i50"
    assert published.rank_items([Context()], 1, harness.catalog).ids[0, 0] == "i50"


def test_single_and_batched_requests_rank_equally(trained):
    contexts = [
        *CONTEXTS,
        Context(items=tuple(ITEMS)[:80], types=bytes(80), times=tuple(range(1, 80_000, 1000))),
    ]
    batched = trained.version.rank_items(contexts, 10, trained.catalog)
    for row, context in enumerate(contexts):
        single = trained.version.rank_items([context], 10, trained.catalog)
        assert single.ids[0].tolist() == batched.ids[row].tolist()


def test_every_changed_byte_is_detected():
    data = TrainingHarness().learn_sessions([["a", "b"]]).version.to_serving_bytes()
    for index in range(len(data)):
        corrupt = bytearray(data)
        corrupt[index] ^= 1 << index % 8
        with pytest.raises(CorruptVersionError):
            codec.decode_version(corrupt)


@pytest.mark.parametrize("text", [b'"model.log.items', b'"attributes', b'"format":2', b'"dtype":"F32'])
def test_changed_header_of_format_2_is_detected(text):
    corrupt = bytearray(FORMAT_2)
    corrupt[corrupt.index(text) + len(text) - 1] += 1
    with pytest.raises(CorruptVersionError):
        ServingModel.from_bytes(corrupt, load_settings())


def test_newer_format_is_not_reported_as_corrupt():
    header = codec.ModelFileHeader(format=codec.FORMAT + 1, number=1, model=load_settings().model, names={})
    with pytest.raises(UserError, match="Upgrade nextclick"):
        codec.decode_version(codec.encode_version(header, {}))


def test_last_valid_version_serves_after_header_corruption(tmp_path):
    harness = TrainingHarness().learn_sessions([["a", "b"]])
    store = publish_version(tmp_path, harness.version)
    harness.version.number = 1
    store.write_model_file(1, harness.version.to_bytes())
    store.publish_model(harness.version, 1)
    for path in (store.get_path(1), store.get_serving_path(1)):
        path.write_bytes(path.read_bytes().replace(b"popularity.now", b"popularity.nov"))
    assert store.load_serving_model(harness.settings).label == "neighbours@0"
    assert store.load_latest_valid(harness.settings, 1).label == "neighbours@0"


def test_stores_with_one_cache_directory_map_one_file(tmp_path):
    harness = TrainingHarness().learn_sessions([["a", "b"]])
    store = publish_version(tmp_path, harness.version)
    store._cache_directory = tmp_path / "cache"
    store.load_serving_model(harness.settings)
    (cached,) = (tmp_path / "cache").iterdir()
    cached.write_bytes(b"corrupt")
    store.load_serving_model(harness.settings)
    store.get_serving_path(0).unlink()
    assert is_mapped(store.load_serving_model(harness.settings).model.log.clicks)


def test_added_variant_model_is_published_at_once(tmp_path):
    version = TrainingHarness().learn_sessions([["a", "b"]] * 3).version
    store = publish_version(tmp_path, version)
    settings = load_settings(model="neighbours", set=["variants.b.share=1", "variants.b.model=popular"])
    assert not store.load_serving_model(settings).has_model("popular")
    catalog = Catalog()
    training = TrainingStage(settings, catalog, None, store.load_latest_valid(settings, 0))
    learner = Learner(settings, MiningStage(settings, catalog), training)
    assert VersionPublisher(learner, store, 1800).run_step()
    assert store.load_serving_model(settings).get_label("popular") == "popular@1"
