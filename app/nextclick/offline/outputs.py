"""Atomic output files, which are replaced only if the command succeeds."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from nextclick_streams.errors import UserError

_LINES_PER_WRITE = 48
_encode_lines = msgspec.json.Encoder().encode_lines


@contextmanager
def open_staged_outputs(
    outputs: Mapping[str, Path | None], inputs: Sequence[Path | None] = ()
) -> Iterator[dict[str, BinaryIO]]:
    """Open a temporary file for each path in `outputs`, so that an invalid path fails before any work.

    The temporary files replace their targets only if the block exits without an exception.
    """
    reserved_paths = {path.resolve(): "an input" for path in inputs if path}
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for option, path in outputs.items():
            if path is None:
                continue
            if path.is_dir():
                raise UserError(f"{option} {path} is a folder. Name a file.")
            if path.exists() and not path.is_file():  # A pipe or device must not be replaced.
                files[option] = stack.enter_context(path.open("wb"))
                continue
            if (target := path.resolve()) in reserved_paths:
                raise UserError(
                    f"{option} {path} would overwrite {reserved_paths[target]}. Name another file."
                )
            reserved_paths[target] = f"the file of {option}"
            files[option] = stack.enter_context(_open_atomic_file(option, target))
        yield files
        for file in files.values():
            file.flush()  # Detect a full disk before any file is replaced.


def write_json_lines(file: BinaryIO, values: Sequence[Any]) -> None:
    # A small buffer stays in the CPU cache, and causes no page faults.
    for start in range(0, len(values), _LINES_PER_WRITE):
        file.write(_encode_lines(values[start : start + _LINES_PER_WRITE]))


def write_json(file: BinaryIO, data: Any) -> None:
    file.write(msgspec.json.format(msgspec.json.encode(data)) + b"\n")


@contextmanager
def _open_atomic_file(option: str, target: Path) -> Iterator[BinaryIO]:
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(target.stat().st_mode if target.exists() else 0o666)
    except OSError as error:
        raise UserError(
            f"{option} {target} cannot be written: {error.strerror}. Name another path."
        ) from None
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
