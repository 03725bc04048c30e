"""Resolves model names to classes. Only `load_plugin` imports code, and it must receive only user-supplied names."""

import dataclasses
import importlib
import inspect
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_args

from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.plugins.session_model import SessionModel
from nextclick_online_model.settings import ModelName

ENTRY_POINTS = "nextclick.models"

_loaded: dict[str, type] = {}


def load_plugin(name: str) -> str:
    """Import `name` (`module:Class`, `file.py:Class` or an entry point), and return its registered name."""
    if name in get_args(ModelName) or name in _loaded:
        return name
    location, colon, class_name = name.rpartition(":")
    if colon:
        module = _import_module(location, name)
        if not hasattr(module, class_name):
            raise PluginError(f"The model {name}: {module.__file__} has no {class_name!r}. Check the name.")
        return register_plugin(getattr(module, class_name), f"{module.__name__}:{class_name}")
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        known = ", ".join([*get_args(ModelName), *sorted(installed.names)])
        raise PluginError(f"There is no model {name!r}. Use one of {known}, or your own as module:Class.")
    return register_plugin(installed[name].load(), name)


def register_plugin(model: Any, name: str | None = None) -> str:
    """Register the class `model` under `name`, or under its import path by default, and return that name."""
    if not isinstance(model, type) or not (issubclass(model, SessionModel) or _is_encoder(model)):
        raise PluginError(
            f"{name or model} is no model. Make it a subclass of nextclick.SessionModel or SessionEncoder."
        )
    name = name or f"{_get_module_name(model)}:{model.__name__}"
    if inspect.isabstract(model):
        raise PluginError(
            f"The model {name} must define {' and '.join(sorted(vars(model)['__abstractmethods__']))}."
        )
    if not dataclasses.is_dataclass(get_settings_class(model)):
        raise PluginError(f"The model {name}: `Settings` must be a dataclass. Put @dataclass above it.")
    _loaded[name] = model
    return name


def get_plugin_class(name: str) -> Any:
    """Return the class registered under `name`, or None."""
    return _loaded.get(name)


def get_settings_class(model: type) -> Any:
    return getattr(model, "Settings", SessionModel.Settings)


def filter_plugin_options(model: type, options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that are fields of the `Settings` of `model`. The rest may belong to other plugins."""
    names = {field.name for field in dataclasses.fields(get_settings_class(model))}
    return {name: value for name, value in options.items() if name in names}


def format_not_loaded_error(name: str) -> str:
    return (
        f"The stored model {name} is not built in, and stored data never causes an import. If you trust its "
        f"code, name it again: with --model {name}, or in your config file where it was named before."
    )


def _is_encoder(model: type) -> bool:
    # If the encoder module is not loaded, no subclass exists. This avoids importing torch.
    encoders = sys.modules.get("nextclick_online_model.neural.networks.encoder")
    return encoders is not None and issubclass(model, encoders.SessionEncoder)


def _get_module_name(model: type) -> str:
    """Return the module name of `model`. For a class in `__main__`, use the script name, which `--model` imports."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return Path(script).stem if model.__module__ == "__main__" and script else model.__module__


def _import_module(location: str, name: str) -> Any:
    file = Path(location).resolve() if location.endswith(".py") else None
    if file and not file.is_file():
        raise PluginError(f"The model {name}: there is no file {file}. Check the path.")
    module_name, directory = (file.stem, file.parent) if file else (location, Path.cwd())
    if not module_name or module_name.startswith("."):
        raise PluginError(f"The model {name} names no module. Write it as module:Class or file.py:Class.")
    # Append, so that the user's directory cannot shadow an installed module.
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise PluginError(
            f"The model {name}: {error}. Install it, run from its directory, or write path/to/file.py:Class."
        ) from None
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise PluginError(f"The model {name}: another module is called {module_name}. Rename the file.")
    return module
