"""Imports plugin models and validates their options."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from nextclick.settings.validation import convert_validated, suggest_name
from nextclick.settings.variants import get_variant_models
from nextclick_online_model.plugins import loading
from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.settings import ModelName
from nextclick_streams.errors import UserError

if TYPE_CHECKING:
    from nextclick.settings import Settings


def encode_setting(value: Any) -> str:
    """Convert a Python setting `value` to a string. A model class is registered and replaced by its name."""
    try:
        return loading.register_plugin(value) if isinstance(value, type) else str(value)
    except PluginError as error:
        raise UserError(str(error)) from None


def import_models(layer: dict[str, Any]) -> None:
    """Import the plugins named in `layer`, and replace their names in place with the stored form.

    `layer` must come from the user, never from a state directory or a topic. Values of the wrong type are left
    for validation to reject.
    """
    model, variants = _to_table(layer.get("model")), _to_table(layer.get("variants"))
    for table, key in (
        (model, "name"),
        (model, "sources"),
        *((_to_table(v), "model") for v in variants.values()),
    ):
        if isinstance(value := table.get(key), list | tuple) and key == "sources":
            table[key] = [_load_plugin(name) if isinstance(name, str) else name for name in value]
        elif isinstance(value, str):
            table[key] = [_load_plugin(value)] if key == "sources" else _load_plugin(value)


def convert_plugin_options(settings: Settings) -> Settings:
    """Return `settings` with `model.options` converted to the types of the plugins' `Settings` classes."""
    model, plugins = settings.model, [loading.get_plugin_class(name) for name in get_plugin_names(settings)]
    classes = [plugin for plugin in plugins if plugin]
    if not classes or len(classes) < len(plugins):
        return settings
    options: dict[str, Any] = {}
    for plugin in classes:
        plugin_options = loading.filter_plugin_options(plugin, model.options)
        typed = convert_validated(
            plugin_options, loading.get_settings_class(plugin), f"model.options of {plugin.__name__}"
        )
        options |= {name: getattr(typed, name) for name in plugin_options}
    for name in model.options.keys() - options.keys():
        known = [
            field for plugin in classes for field in loading.get_settings_class(plugin).__dataclass_fields__
        ]
        raise UserError(f"model.options: unknown key {name!r}; {suggest_name(name, known)}")
    json_options = msgspec.json.decode(msgspec.json.encode(options))
    return msgspec.structs.replace(settings, model=replace(model, options=json_options))


def require_plugins(settings: Settings) -> None:
    """Raise `UserError` if a plugin is not loaded.

    Serving and learning need this; pattern reads and deletion do not.
    """
    for name in get_plugin_names(settings):
        if not loading.get_plugin_class(name):
            raise UserError(loading.format_not_loaded_error(name))


def get_plugin_names(settings: Settings) -> list[str]:
    names = [settings.model.name, *get_variant_models(settings.variants)]
    names += settings.model.sources if "hybrid" in names else ()
    return [name for name in dict.fromkeys(names) if name not in get_args(ModelName)]


def _load_plugin(name: str) -> str:
    try:
        return loading.load_plugin(name)
    except PluginError as error:
        raise UserError(str(error)) from None


def _to_table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
