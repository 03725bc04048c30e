"""Sorts clicks by timestamp, with an external merge sort for input that exceeds memory."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from nextclick_streams.events import AttributeValue, Click
from nextclick_streams.mapping.values import convert_attributes
from nextclick_streams.readers.columnar import get_column_type
from nextclick_streams.readers.files import compute_files_digest
from nextclick_streams.readers.report import ReadReport

CHUNK_CLICKS = 10_000
RUN_CLICKS = 4_000_000
# The fields of `Click` in order. `attributes` is JSON text.
SCHEMA = pl.Schema({name: get_column_type(name) for name in Click.__struct_fields__})
# Column of nanoseconds past `timestamp`, if the input has them. Used only for sorting.
SUBMILLISECOND = "\0nanoseconds"


class ClickSource:
    """A re-iterable sequence of clicks, stably sorted by timestamp."""

    def __init__(
        self, frames: Iterable[pl.DataFrame], report: ReadReport, files: Sequence[Path] = ()
    ) -> None:
        self.report = report
        self.total = 0
        self._files = files
        self._spill_directory: tempfile.TemporaryDirectory[str] | None = None
        self._runs: list[Path] = []
        buffered_frames, buffered_count = [], 0
        for frame in frames:
            buffered_frames.append(frame)
            self.total += len(frame)
            if (buffered_count := buffered_count + len(frame)) >= RUN_CLICKS:
                self._spill_run(_sort_frames(buffered_frames))
                buffered_frames, buffered_count = [], 0
        if self._runs and buffered_count:
            self._spill_run(_sort_frames(buffered_frames))
        self._in_memory = (
            None if self._runs else _sort_frames(buffered_frames).drop(SUBMILLISECOND, strict=False)
        )

    def iter_chunks(self) -> Iterator[list[Click]]:
        return (convert_to_clicks(frame) for frame in self._iter_slices())

    def iter_labelled_chunks(self) -> Iterator[tuple[list[Click], list[str] | None]]:
        for frame in self._iter_slices():
            yield convert_to_clicks(frame), frame["split"].to_list() if "split" in frame.columns else None

    def collect_frame(self) -> pl.DataFrame:
        """Return all clicks in one frame: the fields of `Click`, plus `split` and `period` if the input has them."""
        frame = pl.concat([pl.DataFrame(schema=SCHEMA), *self.iter_frames()], how="diagonal")
        if "period" in frame.columns:
            numbers = frame["period"].cast(pl.Int64, strict=False)
            if numbers.null_count() == frame["period"].null_count():
                frame = frame.with_columns(numbers)
        return frame.with_columns(pl.col("type").fill_null("view"))

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        """Yield sorted frames that fit in memory. Columns that the input lacks may be absent."""
        return self._merge_runs() if self._in_memory is None else iter([self._in_memory])

    def map_frames(self, transform: Callable[[pl.DataFrame], pl.DataFrame]) -> ClickSource:
        return ClickSource(map(transform, self.iter_frames()), self.report, self._files)

    @cached_property
    def digest(self) -> str:
        return compute_files_digest(self._files)

    def _iter_slices(self) -> Iterator[pl.DataFrame]:
        for frame in self.iter_frames():
            yield from frame.iter_slices(CHUNK_CLICKS)

    def _spill_run(self, run: pl.DataFrame) -> None:
        # The directory is readable only by the user, and is deleted with this object.
        self._spill_directory = self._spill_directory or tempfile.TemporaryDirectory(prefix="nextclick-sort-")
        path = Path(self._spill_directory.name, f"{len(self._runs)}.parquet")
        run.write_parquet(path, compression="lz4", row_group_size=2**14)
        np.save(path.with_suffix(".npy"), _compute_nanosecond_times(run).to_numpy())
        self._runs.append(path)

    def _merge_runs(self) -> Iterator[pl.DataFrame]:
        """Split all runs at common pivots of the order (time, run, row), and sort each range in memory."""
        times = [np.load(path.with_suffix(".npy"), mmap_mode="r") for path in self._runs]
        step = max(1, RUN_CLICKS // (4 * len(times)))
        samples = sorted(
            (int(run[row]), run_index, row)
            for run_index, run in enumerate(times)
            for row in range(0, len(run), step)
        )
        boundaries = [
            [
                row
                if run_index == pivot_run
                else int(np.searchsorted(run, time, "right" if run_index < pivot_run else "left"))
                for run_index, run in enumerate(times)
            ]
            for time, pivot_run, row in samples[:: len(times)]
        ]
        for starts, ends in pairwise([*boundaries, [len(run) for run in times]]):
            yield _sort_frames(
                [
                    pl.scan_parquet(path, glob=False).slice(start, end - start).collect()
                    for path, start, end in zip(self._runs, starts, ends, strict=True)
                    if start < end
                ]
            ).drop(SUBMILLISECOND, strict=False)


def _sort_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    frame = pl.concat(frames, how="diagonal") if frames else pl.DataFrame(schema=SCHEMA)
    times = _compute_nanosecond_times(frame)
    return frame if times.is_sorted() else frame.sort(pl.lit(times), maintain_order=True)


def _compute_nanosecond_times(frame: pl.DataFrame) -> pl.Series:
    rest = frame[SUBMILLISECOND].fill_null(0) if SUBMILLISECOND in frame.columns else 0
    return frame["timestamp"] * 10**6 + rest


def convert_to_clicks(frame: pl.DataFrame) -> list[Click]:
    """Convert the rows of `frame` to clicks. Equal attributes share one dict, which must not be mutated."""
    fields: dict[str, Iterable[Any]] = {name: repeat(None) for name in SCHEMA} | {"type": repeat("view")}
    for column in frame.select(name for name in SCHEMA if name in frame.columns):
        if column.null_count() < len(column):
            fields[column.name] = (column.fill_null("view") if column.name == "type" else column).to_list()
            if column.name == "attributes":
                fields["attributes"] = map(_decode_attributes, fields["attributes"])
    return list(map(Click, *fields.values())) if len(frame) else []


@lru_cache(2**17)
def _decode_attributes(text: str | None) -> dict[str, AttributeValue] | None:
    return (convert_attributes(msgspec.json.decode(text), frozenset()) or None) if text else None
