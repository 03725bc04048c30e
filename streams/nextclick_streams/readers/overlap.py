"""Deduplicates clicks across overlapping export files."""

from collections.abc import Iterable, Iterator

import polars as pl

from nextclick_streams.readers.report import ReadReport

# Column with the index of each click's source file.
FILE_INDEX = "\0file"
_IDENTITY_COLUMNS = ("visitor_id", "session_id", "event_id", "item_id", "type", "split", "period")
# Two exports of one log often differ in timestamp precision.
_SECOND = pl.col("timestamp") // 1000


def deduplicate_across_files(frames: Iterable[pl.DataFrame], report: ReadReport) -> Iterator[pl.DataFrame]:
    """Deduplicate time-ordered `frames`, keeping as many identical clicks as any single file contains."""
    duplicate_count = 0
    for frame in _align_frames_to_seconds(frames):
        kept = _drop_duplicates(frame)
        duplicate_count += len(frame) - len(kept)
        yield kept.drop(FILE_INDEX)
    if duplicate_count:
        report.accepted -= duplicate_count
        report.add_note(
            f"The files overlap: {duplicate_count:,} clicks that another file has too were taken once."
        )


def _align_frames_to_seconds(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Rechunk `frames` so that no second spans two frames."""
    rest: list[pl.DataFrame] = []
    for frame in frames:
        frame = pl.concat([*rest, frame], how="diagonal")
        end = frame.select((_SECOND.ne(_SECOND.last())).sum()).item()
        yield frame[:end]
        rest = [frame[end:]]
    yield from rest


def _drop_duplicates(frame: pl.DataFrame) -> pl.DataFrame:
    if "type" in frame.columns:
        frame = frame.with_columns(pl.col("type").fill_null("view"))
    click = pl.struct(_SECOND, *(name for name in _IDENTITY_COLUMNS if name in frame.columns)).hash()
    duplicates = (
        frame.select(FILE_INDEX, click=click)
        .with_row_index()
        .filter(pl.col("click").is_duplicated())
        .with_columns(nth=pl.int_range(pl.len()).over("click", FILE_INDEX))
        .filter(~pl.struct("click", "nth").is_first_distinct())
    )
    return frame.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(duplicates["index"].implode()))
