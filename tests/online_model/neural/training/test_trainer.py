import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from nextclick import Recommender
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import PURCHASE, Queries, Sessions
from nextclick_simulator import synthetic
from tests.online_model.helpers import (
    create_metadata,
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)

METADATA = create_metadata(100)


def test_nan_update_is_rolled_back_and_training_continues(caplog):
    model = train_model(create_test_model("cspm"), generate_sequential_sessions(600, 100), METADATA)
    before = rank_sessions(model, METADATA, [[1, 2]])
    model.source.trainer.network.pooling_bias.data[0] = torch.nan
    model.learn_sessions(generate_sequential_sessions(100, 100), METADATA)
    model.wait_for_training()
    assert "not finite" in caplog.text
    np.testing.assert_array_equal(rank_sessions(model, METADATA, [[1, 2]]).scores, before.scores)
    train_model(model, generate_sequential_sessions(100, 100), METADATA)
    assert all(np.isfinite(array).all() for array in model.get_state_dict().values())
    assert not np.array_equal(rank_sessions(model, METADATA, [[1, 2]]).scores, before.scores)


def test_shed_sessions_are_buffered_without_weight_update():
    model = train_model(create_test_model("cspm"), generate_sequential_sessions(600, 100), METADATA)
    before, clicks = model.source.get_state_dict(), model.source.trainer.replay_buffer.size
    model.learn_sessions(shed := generate_sequential_sessions(200, 100), METADATA, train=False)
    assert model.source.trainer.replay_buffer.size == clicks + len(shed.items)
    assert all(np.array_equal(array, before[name]) for name, array in model.source.get_state_dict().items())


def test_new_item_vector_is_near_items_with_same_value():
    rng = np.random.default_rng(0)
    sessions = Sessions.from_lists([rng.integers(10) + 10 * rng.integers(10, size=4) for _ in range(1500)])
    model = train_model(create_test_model("cspm"), sessions, METADATA)
    model.flush_updates(create_metadata(104))
    vectors = model.source.scorer.vectors
    assert set(np.argsort(-vectors[:100] @ vectors[103])[:5] % 10) == {3}


def test_new_items_with_single_value_do_not_displace_clicked_items():
    model, listed = (
        train_model(create_test_model("cspm"), generate_sequential_sessions(600, 100), METADATA),
        replace(create_metadata(300), clicked=np.arange(300) < 100),
    )
    before = rank_sessions(model, METADATA, [[1, 2]], k=20).items
    model.add_items(np.arange(100, 300), listed)
    np.testing.assert_array_equal(rank_sessions(model, listed, [[1, 2]], k=20).items, before)
    assert set(rank_sessions(model, listed, [[1, 2]], allowed_mask=~listed.clicked).items[0] % 10) == {3}


def test_one_loss_is_reported_per_session_with_target():
    model = train_model(create_test_model("cspm"), generate_sequential_sessions(900, 100), METADATA)
    model.learn_sessions(Sessions.from_lists([[1, 2, 3]] * 40 + [[5], [1, 77]]), METADATA)
    model.wait_for_training()
    losses = model.drain_losses()
    assert (len(losses), losses.argmax(), len(model.drain_losses())) == (41, 40, 0)


def test_evicted_value_embedding_is_reset():
    model = train_model(create_test_model("cspm"), generate_sequential_sessions(600, 100), METADATA)
    before = model.source.get_state_dict()
    model.evict_values(np.array([3]))
    assert not model.source.scorer.values[3 + 1].any()
    after = model.source.get_state_dict()
    assert np.flatnonzero((before["values"] != after["values"]).any(1)).tolist() == [3 + 1]
    assert after["value_squares"][3 + 1] < before["value_squares"][3 + 1] / 10


@pytest.mark.parametrize("name", ["fapat", "cspm"])
@pytest.mark.parametrize("signal", ["types", "times"])
def test_network_uses_event_type_and_gap(name, signal):
    def build_sessions(firsts, flags):
        plain = Sessions.from_lists(np.stack([firsts, firsts + 20, 40 + flags], 1))
        column = flags[:, None] * np.array([0, 1, 1])
        if signal == "types":
            return replace(plain, types=(column * PURCHASE).astype(np.uint8).ravel())
        return replace(plain, times=(column * 600_000 + np.arange(3) * 5_000).ravel())

    def compute_accuracy(**settings):
        rng = np.random.default_rng(0)
        model = create_test_model(name, learning_rate=0.01, **settings)
        train_model(model, build_sessions(rng.integers(20, size=1200), rng.integers(2, size=1200)), METADATA)
        flags = np.arange(40) // 20
        queries, _ = Queries.from_windows(build_sessions(np.arange(40) % 20, flags), METADATA.item_values)
        return (
            model.rank_items(queries, METADATA, 1, np.ones(100, bool)).items[1::2, 0] == 40 + flags
        ).mean()

    assert compute_accuracy() > 0.9
    assert compute_accuracy(event_context=False) <= 0.5


@pytest.mark.parametrize("name", ["fapat", "cspm"])
def test_inference_copy_ranks_new_item_by_words(name):
    """Each session has one of ten topics, which is encoded in one of each item's four words."""
    rng = np.random.default_rng(0)
    words = np.hstack([np.arange(110)[:, None] % 10, rng.integers(10, 30, (110, 3))]).astype(np.int32)
    listed = ItemMetadata(words[:, :0], 30, item_features=words, clicked=np.arange(110) < 100)
    known = ItemMetadata(words[:100, :0], 30, item_features=words[:100])
    sessions = Sessions.from_lists([rng.integers(10) + 10 * rng.integers(10, size=4) for _ in range(1000)])
    (copy := create_test_model(name)).load_state_dict(
        train_model(create_test_model(name), sessions, known).get_state_dict(), known
    )
    copy.add_items(np.arange(100, 110), listed)
    assert copy.source._trainer is None
    ranks = rank_sessions(copy, listed, [[topic, topic + 10] for topic in range(10)], k=12).find_ranks(
        np.arange(100, 110)
    )
    assert (ranks > 0).all()


def test_state_without_event_embeddings_loads_and_trains():
    model = train_model(
        create_test_model("cspm", event_context=False), generate_sequential_sessions(300, 100), METADATA
    )
    (restored := create_test_model("cspm")).load_state_dict(
        {name: array for name, array in model.get_state_dict().items() if name != "neural.network.events"},
        METADATA,
    )
    np.testing.assert_allclose(
        rank_sessions(restored, METADATA, [[1, 2]]).scores,
        rank_sessions(model, METADATA, [[1, 2]]).scores,
        atol=1e-6,
    )
    assert (
        train_model(restored, generate_sequential_sessions(100, 100), METADATA)
        .get_state_dict()["neural.network.events"]
        .any()
    )


def test_training_preserves_torch_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        model = train_model(create_test_model("hybrid"), generate_sequential_sessions(400, 100), METADATA)
        with ThreadPoolExecutor(1) as later:
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (3, 3)
        assert model.ranker.steps > 0
    finally:
        torch.set_num_threads(before)


def test_inference_from_saved_model_does_not_import_torch(tmp_path):
    recommender = Recommender(device="cpu")
    recommender.observe([click for chunk in synthetic.Shop(items=100).clicks(300) for click in chunk])
    recommender.save(tmp_path)
    expected = recommender.recommend(["tents-1"], 5)
    script = (
        "import sys, nextclick\n"
        "items = nextclick.Recommender.load(sys.argv[1]).recommend(['tents-1'], 5)\n"
        "print('torch' in sys.modules, *(item.item_id for item in items))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert printed == ["False", *(item.item_id for item in expected)]
    assert any(b"neural.network." in path.read_bytes() for path in tmp_path.rglob("*.safetensors"))
