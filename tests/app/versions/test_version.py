import pytest

from nextclick.learning.training import TrainingStage
from nextclick.settings import load_settings
from nextclick.versions.features import tokenize_text
from nextclick.versions.version import ModelVersion
from tests.app.versions.harness import DAY, TrainingHarness


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Men's T-Shirt, T-SHIRT (Größe \uff2c)", ["men", "s", "t", "shirt", "grösse", "l"]),
        ("Чайник «Тефаль»", ["чайник", "тефаль"]),
        ("लाल कुर्ता।", ["लाल", "कुर्ता"]),
        ("华为手机P30、黑", ["华为", "为手", "手机", "p30", "黑"]),
    ],
)
def test_tokenizer_handles_multiple_scripts(title, expected):
    assert tokenize_text(title) == expected


def test_item_features_include_title_tokens_and_all_values():
    harness = TrainingHarness(
        items={"a": {"title": "Red tent", "category": "tents", "tags": ["camp", "sale"]}}
    ).learn_sessions([["a"]])
    shop, names = harness.version.item_metadata, harness.version.vocabulary.values.names
    described = [names[number].split("\0")[1] for number in (*shop.item_values[0], *shop.item_features[0])]
    assert sorted(described) == ["camp", "red", "sale", "tent", "tents"]


def test_reused_value_index_resets_embedding():
    harness = TrainingHarness(
        "cspm", {f"i{n}": {"brand": "dead" if n < 20 else "alive"} for n in range(40)}, window="1d"
    )
    harness.learn_sessions([[f"i{n % 20}", f"i{(n + 1) % 20}"] for n in range(600)])
    values, scorer = harness.version.vocabulary.values, harness.version.model.source.scorer
    number = values.indices["brand\0dead"]
    before = scorer.values[number + 1].copy()
    harness.catalog.replace_entries([harness.catalog.get_entry(f"i{n}") for n in range(20, 40)], force=True)
    for _ in range(12):
        harness.learn_sessions([harness.make_session(["i20", "i21"], after=DAY // 2)])
    harness.upsert_catalog_items({"i40": {"brand": "newborn"}})
    harness.learn_sessions([["i20"]])
    after = scorer.values[values.indices["brand\0newborn"] + 1]
    assert values.indices["brand\0newborn"] == number
    assert after @ before < 0.3 * (before @ before)


def test_version_contains_each_variant_model(tmp_path):
    config = tmp_path / "shop.toml"
    config.write_text('[variants.a]\nshare = 0.5\n[variants.b]\nshare = 0.5\nmodel = "popular"\n')
    harness = TrainingHarness(config=config).learn_sessions([["a", "b"]] * 3 + [["c"]] * 9).reload_version()
    assert harness.rank_item_ids(["a"], k=1) == ["b"]
    assert harness.rank_item_ids(["a"], k=1, model="popular") == ["c"]
    assert (harness.version.label, harness.version.get_label("popular")) == ("neighbours@0", "popular@0")


def test_added_variant_model_is_backfilled_from_session_log():
    data = TrainingHarness("hybrid").learn_sessions([["a", "b"]] * 3 + [["c"]] * 9).version.to_bytes()
    harness = TrainingHarness("hybrid", changes=["variants.b.share=1", "variants.b.model=neighbours"])
    harness.version = ModelVersion.from_bytes(data, harness.settings)
    assert harness.version.get_label("neighbours") == "hybrid@0"
    TrainingStage(harness.settings, harness.catalog, None, harness.version)
    assert harness.version.get_label("neighbours") == "neighbours@0"
    response = harness.rank_with_reasons(["a"], model="neighbours")
    assert (response["b"], response["c"]) == ("viewed in similar sessions", "fallback: popular now")


def test_only_tensor_shape_settings_come_from_stored_version():
    data = TrainingHarness().version.to_bytes()
    settings = ModelVersion.from_bytes(data, load_settings(set=["model.neighbours=7"])).model.settings
    assert (settings.name, settings.dimensions, settings.neighbours) == ("neighbours", 16, 7)
