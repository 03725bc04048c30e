"""Serialises an object's attributes as plain data, and restores them into a new instance.

Unlike a pickle, the data references no class or function, so loading it executes no code. Nested objects are
updated in place and never instantiated: the constructor must create them.
"""

import base64
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.plugins.events import Event

_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict, defaultdict)}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_SCALARS = (str, int, float, bool, type(None))
_HINT = "Give the model `dump` and `restore` methods of its own."


def encode_attributes(attributes: Mapping[str, Any], location: str) -> dict[str, Any]:
    return {
        name: _encode_attribute(value, f"{location}.{name}")
        for name, value in attributes.items()
        if not (inspect.isroutine(value) or isinstance(value, type | partial))
    }


def restore_attributes(target: Any, encoded: Mapping[str, Any], location: str) -> None:
    for name, data in encoded.items():
        vars(target)[name] = _decode_value(data, vars(target).get(name), f"{location}.{name}")


def _encode_attribute(value: Any, location: str) -> Any:
    kind: Any = type(value)
    if isinstance(value, np.random.Generator):
        return ["generator", _encode_value(value.bit_generator.state, location)]
    if kind.__new__ is object.__new__ and hasattr(value, "__dict__"):
        return ["object", encode_attributes(vars(value), location)]
    if hasattr(kind, "__setstate__") and kind.__getstate__ is not object.__getstate__:
        return ["state", _encode_value(value.__getstate__(), location)]
    return _encode_value(value, location, has_factory=True)


def _encode_value(value: Any, location: str, has_factory: bool = False) -> Any:
    """Encode `value` as a scalar or as [tag, content]. A defaultdict requires `has_factory`, to be reconstructed."""
    kind, name = type(value), type(value).__name__
    if kind in _SCALARS:
        return value
    if kind is _MAPPINGS.get(name) and (has_factory or kind is not defaultdict):
        inner = kind is defaultdict
        return [
            name,
            [
                [_encode_value(key, location), _encode_value(entry, location, inner)]
                for key, entry in value.items()
            ],
        ]
    if kind is _SEQUENCES.get(name):
        return [name, [_encode_value(entry, location) for entry in value]]
    if kind is Event:
        return [name, [_encode_value(entry, location) for entry in value]]
    if kind is deque:
        return [name, [[_encode_value(entry, location) for entry in value], value.maxlen]]
    if kind is bytes:
        return [name, base64.b64encode(value).decode()]
    if kind is np.ndarray and not value.dtype.hasobject:
        return [name, [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]]
    if isinstance(value, np.generic):
        return _encode_value(value.item(), location)
    raise PluginError(f"{location} holds a {name}, which cannot be saved as plain data. {_HINT}")


def _decode_value(data: Any, existing: Any, location: str) -> Any:
    if not isinstance(data, list):
        return data
    tag, content = data
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode_value(entry, None, location) for entry in content)
    if tag == "Event":
        return Event(*(_decode_value(entry, None, location) for entry in content))
    if tag == "deque":
        return deque((_decode_value(entry, None, location) for entry in content[0]), content[1])
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "ndarray":
        return np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1]).copy()
    if tag in _MAPPINGS and tag != "defaultdict":
        pairs = {
            _decode_value(key, None, location): _decode_value(entry, None, location) for key, entry in content
        }
        return _MAPPINGS[tag](pairs)
    if existing is None:
        raise PluginError(f"{location} cannot be restored, since the constructor does not make it. {_HINT}")
    if tag == "defaultdict":
        existing.clear()
        for key, entry in content:
            made = existing.default_factory() if isinstance(entry, list) and entry[0] == tag else None
            existing[_decode_value(key, None, location)] = _decode_value(entry, made, location)
    elif tag == "generator":
        existing.bit_generator.state = _decode_value(content, None, location)
    elif tag == "state":
        existing.__setstate__(_decode_value(content, None, location))
    else:
        restore_attributes(existing, content, location)
    return existing
