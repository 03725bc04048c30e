"""Merges settings layers in order: defaults, state directory, TOML file, command line."""

import tomllib
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from nextclick.settings.plugins import convert_plugin_options, encode_setting, import_models
from nextclick.settings.schema import Settings
from nextclick.settings.validation import convert_validated, split_key_path
from nextclick_online_model.settings import ARCHITECTURE_SETTINGS
from nextclick_streams.errors import UserError

# If a config file defined an entry of these tables, the entire entry is removed with it.
_NAMED_TABLES = ("placements", "campaigns", "variants")
# Command-line option -> dotted key, for settings inside a section.
_OPTION_KEYS = {
    "model": "model.name",
    "device": "model.device",
    "exclude": "rules.exclude",
    "format": "input.format",
    "kafka": "kafka.bootstrap",
    "host": "http.host",
    "port": "http.port",
}


def load_settings(config: Path | None = None, stored: Settings | None = None, **overrides: Any) -> Settings:
    """Merge `stored`, the TOML file `config` and `overrides`, in increasing priority.

    `overrides` are options by name (`model="fapat"`), sections (`rules={...}`), or `set=["a.b=1"]`. None values
    are ignored.
    """
    layers = []
    for name, value in overrides.items():
        if name != "set" and value is not None:
            data = msgspec.to_builtins(value, enc_hook=encode_setting)
            key = name if isinstance(data, dict) else _OPTION_KEYS.get(name, name)
            layers.append(("Options", _nest_value(key, data)))
    layers += [
        (f"--set {text.partition('=')[0]}", _parse_assignment(text)) for text in overrides.get("set") or ()
    ]

    settings = stored or Settings()
    data, file_keys = msgspec.to_builtins(settings), list(settings.from_file)
    if config is not None:
        from_file = _read_toml(config)
        try:
            import_models(from_file)
        except UserError as error:
            raise UserError(f"{config}: {error}") from None
        data, file_keys = _remove_keys(data, file_keys), _list_key_paths(from_file)
    for _, layer in layers:
        import_models(layer)
        layer_keys = set(_list_key_paths(layer))
        file_keys = [key for key in file_keys if key not in layer_keys]
    if config is not None:
        layers.insert(0, (str(config), from_file))

    # Only the last result must be valid, since a later layer may complete an earlier one, as two shares do.
    # An error names the first layer from which on it occurs.
    cause = message = None
    for location, layer in layers:
        data = _merge_tables(data, layer) | {"from_file": file_keys}
        try:
            settings, cause = convert_validated(data, Settings, location), None
        except UserError as error:
            if cause != (cause := str(error).removeprefix(location)):
                message = str(error)
    if cause is not None:
        raise UserError(message)
    return convert_plugin_options(settings)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path given to --config") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}; the file must be TOML, saved as UTF-8") from None


def _parse_assignment(text: str) -> dict[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UserError(f"--set {text}: no value; write it as section.key=value")
    if not value.startswith(("[", "{", '"')):
        # An unquoted value stays a string until conversion to the setting's type, so 007 keeps its zeros.
        return _nest_value(key, value)
    try:
        return _nest_value(key, tomllib.loads(f"value = {value}")["value"])
    except tomllib.TOMLDecodeError:
        raise UserError(f'--set {key}: the value is not TOML; write a list as ["a", "b"]') from None


def _nest_value(key: str, value: Any) -> dict[str, Any]:
    for name in reversed(split_key_path(key, Settings)):
        value = {name: value}
    return value


def _merge_tables(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Merge `override` into `base` recursively. An empty table in `override` clears the one in `base`."""
    merged = base | {key: value for key, value in override.items() if value is not None}
    for key, value in override.items():
        if value and isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_tables(base[key], value)
    return merged


def _list_key_paths(layer: dict[str, Any]) -> list[tuple[str, ...]]:
    """Return the key path of each leaf value in `layer`."""
    return [
        (name, *subpath)
        for name, value in layer.items()
        for subpath in (_list_key_paths(value) if value and isinstance(value, dict) else [()])
    ]


def _remove_keys(data: dict[str, Any], keys: Iterable[tuple[str, ...]]) -> dict[str, Any]:
    """Remove `keys` from `data` in place, except the model settings that determine the stored weights' shapes."""
    for key in keys:
        if key[0] in _NAMED_TABLES:
            key = key[:2]
        if key[0] != "model" or key[-1] not in ARCHITECTURE_SETTINGS:
            reduce(lambda table, name: table.get(name) or {}, key[:-1], data).pop(key[-1], None)
    return data
