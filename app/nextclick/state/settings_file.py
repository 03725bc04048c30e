"""A state directory's `state.json`: the format version, the checkpoint number and the settings."""

from pathlib import Path
from typing import Any

import msgspec

from nextclick.settings import Settings, convert_validated
from nextclick.state.checkpoint import Checkpoint, InconsistentStateError
from nextclick.versions.files import write_atomically
from nextclick_online_model.settings import ARCHITECTURE_SETTINGS
from nextclick_streams.errors import UserError
from nextclick_streams.formats import decode_versioned

FORMAT = 3
FILE_NAME = "state.json"
# Not persisted: these are specific to one input or deployment, and may contain secrets.
_TRANSIENT_KEYS = ("input", "overlap", "kafka", "http", "storefront")
_RECOVERY_HINT = "delete it to recover the settings of the last checkpoint, or restore a backup"


class _SettingsFile(msgspec.Struct):
    format: int
    # The file is written before the store's batch, so this number is the store's or the next one.
    checkpoint: int | None = None
    settings: dict[str, Any] = {}


def read_settings(directory: Path) -> Settings | None:
    """Return the settings stored in `directory`, or None if it has no `state.json`."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file; --state takes a directory")
    path = directory / FILE_NAME
    return decode_settings(path.read_bytes(), path) if path.exists() else None


def decode_settings(data: bytes, path: Path) -> Settings:
    contents = _decode_contents(data, path)
    if contents.format < 2:
        # Format 1 did not record a rule's source. A config file, if given, takes precedence.
        contents.settings["from_file"] = [["rules", rule] for rule in contents.settings.get("rules", {})]
    if contents.format < 3:
        contents.settings.setdefault("retention", "30d")
    return convert_validated(contents.settings, Settings, str(path))


def write_settings(directory: Path, settings: Settings, checkpoint: Checkpoint) -> bytes:
    """Write `state.json`, and return its contents."""
    contents = _SettingsFile(FORMAT, checkpoint.number, _get_persistent_settings(settings))
    write_atomically(
        directory / FILE_NAME, data := msgspec.json.format(msgspec.json.encode(contents)) + b"\n"
    )
    return data


def validate_checkpoint_number(directory: Path, checkpoint: Checkpoint) -> None:
    if not (path := directory / FILE_NAME).exists():
        return
    number = _decode_contents(path.read_bytes(), path).checkpoint
    if (number or 0) < checkpoint.number and checkpoint.token:
        raise UserError(
            f"{path} is older than store/, which is at checkpoint {checkpoint.number}, so it may lack rules and "
            f"other settings; {_RECOVERY_HINT}"
        )
    if (number or 0) > checkpoint.number + 1:
        raise InconsistentStateError(
            directory,
            f"{FILE_NAME} is at checkpoint {number} and store/ is at checkpoint {checkpoint.number}, "
            "so store/ lacks the changes in between",
        )


def has_changed_settings(stored: Settings | None, settings: Settings) -> bool:
    return stored is None or _get_persistent_settings(stored) != _get_persistent_settings(settings)


def validate_model_shape(stored: Settings, settings: Settings, location: str) -> None:
    """Raise `UserError` if `settings` changes the model's shape, which would invalidate the stored weights."""
    for key in ARCHITECTURE_SETTINGS:
        if (before := getattr(stored.model, key)) != (after := getattr(settings.model, key)):
            raise UserError(
                f"{location} was built with model.{key} = {before!r}, which cannot change to {after!r}; "
                "omit that setting, or use a new state directory"
            )


def validate_erasing_changes(
    stored: Settings, settings: Settings, location: str, history_ms: int | None = None
) -> None:
    """Raise `UserError` if `settings` would erase data that `stored` keeps. Skip the call for `--force`.

    `history_ms` is the event time between the first and the last click, or None if it is unknown.
    """
    for key, before_ms, after_ms, contents in (
        ("retention", stored.retention_ms, settings.retention_ms, "visitors' histories"),
        ("window", stored.window_ms, settings.window_ms, "pattern counts"),
    ):
        is_shorter = after_ms is not None and (before_ms is None or after_ms < before_ms)
        if is_shorter and (history_ms is None or history_ms > (after_ms or 0)):
            before, after = getattr(stored, key), getattr(settings, key)
            raise UserError(
                f"{location} has {key} = {before!r}, and a change to {after!r} would erase its older {contents}. "
                f"Keep them with --set {key}={before}, or erase them with --force."
            )


def _decode_contents(data: bytes, path: Path) -> _SettingsFile:
    try:
        return decode_versioned(data, _SettingsFile, FORMAT, str(path.parent))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UserError(f"{path} is corrupt ({error}); {_RECOVERY_HINT}") from None


def _get_persistent_settings(settings: Settings) -> dict[str, Any]:
    persistent = {
        key: value for key, value in msgspec.to_builtins(settings).items() if key not in _TRANSIENT_KEYS
    }
    del persistent["model"]["device"]
    return persistent
