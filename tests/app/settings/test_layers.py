import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick import Rules, UserError
from nextclick.settings import Settings, load_settings


def load_from_toml(tmp_path, content, **overrides):
    path = tmp_path / "shop.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path, **overrides)


def test_load_settings_returns_defaults():
    settings = load_settings()
    assert (settings.k, settings.model.name, settings.rules.exclude) == (20, "hybrid", "current")
    assert (settings.window_ms, settings.gap_ms) == (28 * 86_400_000, 30 * 60_000)
    assert load_settings(window="all").window_ms is None


def test_layers_override_only_their_own_keys(tmp_path):
    stored = load_settings(seed=1, k=1, min_support=9, rules={"only": {"brand": "acme"}})
    content = "seed = 2\nk = 2\n[rules]\nexclude = 'seen'\nonly.size = 'L'"
    settings = load_from_toml(
        tmp_path, content, stored=stored, k=3, exclude=None, set=["rules.blocked=['007']"]
    )
    assert (settings.min_support, settings.seed, settings.k) == (9, 2, 3)
    assert (settings.rules.exclude, settings.rules.blocked) == ("seen", ("007",))
    assert settings.rules.only == {"brand": "acme", "size": "L"}
    assert load_settings(stored=settings, set=["rules.only={}"]).rules.only == {}


def test_rules_object_preserves_exclude_option():
    assert load_settings(exclude="seen", rules=Rules(blocked=("a",))).rules == Rules("seen", blocked=("a",))


def test_set_converts_value_to_setting_type():
    texts = ["k=5", "model.patterns=false", "rules.only.code=007", "kafka.client.sasl.username=1"]
    settings = load_settings(set=texts)
    assert (settings.k, settings.model.patterns, settings.rules.only) == (5, False, {"code": "007"})
    assert settings.kafka.client == {"sasl.username": "1"}


def test_config_accepts_bom_and_crlf(tmp_path):
    saved = load_from_toml(tmp_path, b"\xef\xbb\xbfk = 7\r\n[model]\r\nname = 'cspm'\r\n")
    assert saved.to_public_dict() == load_settings(k=7, model="cspm").to_public_dict()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("windwo = '3d'", "unknown key 'windwo'; did you mean 'window'"),
        ("min-support = 3", "did you mean 'min_support'"),
        ("[modle]\nname = 'fapat'", "did you mean 'model'"),
        ("[model]\ndropuot = 0.1", "unknown key 'model.dropuot'; did you mean 'dropout'"),
        ("exclude = 'seen'", "did you mean 'rules.exclude'"),
        ("[rules]\nwindow = '3d'", "move it above the first"),
        ("model = 'fapat'", "model: .*name"),
        ("[model]\nname = 'fapt'", "Use one of .*fapat"),
        ("[placements.home]\nknid = 'next'", "unknown key 'placements.home.knid'; did you mean 'kind'"),
        ("window = '28'", "window is '28'.*28d"),
        ("k = 0", "k: Expected `int` >= 1"),
        ("retention = '5m'", "shorter than session_gap"),
        ("[rules.max_per]\nbrand = 0", "rules.max_per.*>= 1"),
        ("k = ", "line 1|end of document"),
        ("k = 5".encode("utf-16"), "saved as UTF-8"),
    ],
)
def test_config_error_includes_path_and_hint(tmp_path, content, message):
    with pytest.raises(UserError, match=f"shop.toml: .*({message})"):
        load_from_toml(tmp_path, content)


def test_missing_config_error_includes_path(tmp_path):
    with pytest.raises(UserError, match=r"absent\.toml: No such file"):
        load_settings(tmp_path / "absent.toml")


def test_secrets_are_redacted():
    settings = load_settings(
        http={"token": "hunter2" * 3},
        kafka={"client": {"sasl.password": "hunter2"}},
        input={"schema_registry": "https://me:hunter2@registry.example"},
    )
    assert "hunter2" not in json.dumps(settings.to_public_dict())
    assert "hunter2" not in repr(settings.http)


@given(
    st.sampled_from(["", *Settings.__struct_fields__, "rules.only", "model.dropout"]), st.text('.=[]{}"a1-')
)
def test_arbitrary_assignment_parses_or_raises_user_error(key, rest):
    try:
        assert isinstance(load_settings(set=[f"{key}={rest}", key + rest]), Settings)
    except UserError as error:
        assert str(error).startswith("--set")


def test_set_supports_nested_keys():
    settings = load_settings(set=["placements.home.rules.exclude=seen", "placements.home.rules.only.a.b=c"])
    assert settings.placements["home"].rules == Rules(exclude="seen", only={"a.b": "c"})


def test_cross_field_checks_apply_to_the_last_layer():
    shares = ["variants.control.share=0.5", "variants.b.share=0.5"]
    assert set(load_settings(set=shares).variants) == {"control", "b"}
    with pytest.raises(UserError, match="--set k: "):
        load_settings(set=[shares[0], "k=many", shares[1], "seed=1"])
    with pytest.raises(UserError, match="add up to"):
        load_settings(set=shares[:1])
