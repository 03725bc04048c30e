"""Writes a stream of data frames as Parquet, CSV or JSON Lines, one frame in memory at a time."""

import tempfile
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import polars as pl

from nextclick_streams.errors import UserError

FrameWriter = Callable[[Iterable[pl.DataFrame], pl.Schema, BinaryIO], None]
# Text that a spreadsheet would evaluate as a formula.
_FORMULA_PREFIX = r"^(\s*[=+\-@]|[\t\r])"


def get_frame_writer(path: Path) -> FrameWriter:
    writers = {
        ".parquet": _write_parquet,
        ".csv": _write_csv,
        ".jsonl": _write_json_lines,
        ".ndjson": _write_json_lines,
    }
    if (writer := writers.get(path.suffix.lower())) is None:
        raise UserError(f"--out {path} has no known format; end its name with .parquet, .csv or .jsonl")
    return writer


def _write_csv(frames: Iterable[pl.DataFrame], schema: pl.Schema, file: BinaryIO) -> None:
    header = pl.DataFrame([schema.names()], orient="row")
    for frame in chain([header], frames):
        escaped = frame.with_columns(pl.col(pl.String).str.replace(_FORMULA_PREFIX, "'$1"))
        file.write(escaped.write_csv(include_header=False, float_scientific=False).encode())


def _write_json_lines(frames: Iterable[pl.DataFrame], schema: pl.Schema, file: BinaryIO) -> None:
    for frame in frames:
        file.write(frame.write_ndjson().encode())


def _write_parquet(frames: Iterable[pl.DataFrame], schema: pl.Schema, file: BinaryIO) -> None:
    # polars cannot append to a Parquet file, so the frames are spooled to disk and then merged in a stream.
    with tempfile.TemporaryDirectory(prefix="nextclick-export-") as directory:
        paths = []
        for index, frame in enumerate(chain([schema.to_frame()], frames)):
            paths.append(Path(directory, f"{index}.parquet"))
            frame.write_parquet(paths[-1], compression="lz4")
        pl.scan_parquet(paths, glob=False).sink_parquet(file)
