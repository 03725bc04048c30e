"""Tests the inference copy of a network."""

import numpy as np
import pytest

from nextclick_online_model.neural.inference.approximate_search import ApproximateIndex
from nextclick_online_model.neural.inference.scorer import NetworkScorer
from nextclick_online_model.settings import ModelSettings


@pytest.mark.parametrize(("item_count", "is_approximate"), [(250_000, False), (10_000, True)])
def test_setting_decides_whether_search_is_approximate(item_count, is_approximate):
    scorer = NetworkScorer("cspm", ModelSettings(dimensions=4, approximate_search=is_approximate))
    vectors = np.random.default_rng(0).standard_normal((item_count, 4), np.float32)
    scorer.set_vectors(np.arange(item_count), vectors)
    items, _ = scorer.search_items(vectors[:1], np.ones(item_count, np.bool_), 5)
    assert (vectors @ vectors[0]).argmax() in items[0]
    assert isinstance(scorer._index, ApproximateIndex) == is_approximate


def test_approximate_search_without_faiss_names_extra(monkeypatch):
    monkeypatch.setattr("nextclick_online_model.settings.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"needs faiss.*\[large\]"):
        ModelSettings(approximate_search=True)
