"""A common table interface, with row locations, for Parquet, CSV, JSON and data frames."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import msgspec
import polars as pl

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.envelopes import unwrap_envelope
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import Rejected
from nextclick_streams.readers.column_types import (
    cast_inexact_numbers,
    cast_times_to_text,
    convert_pandas_column,
)
from nextclick_streams.readers.delimited import LINE, TRUNCATED_LINE, DelimitedReader
from nextclick_streams.readers.files import has_magic_bytes, iter_text_blocks, open_decompressed
from nextclick_streams.readers.merchant import iter_feed_items
from nextclick_streams.readers.report import ReadReport

BATCH_ROWS = 250_000
MAX_JSON_ARRAY_CHARACTERS = 2**28
_SAMPLED_EVENTS = 200
# The first line may be a comment or truncated, and is then rejected as invalid JSON.
_JSON_ARRAY = re.compile(r'\[\s*[{\]]|(?!\{)[^\n]*\n\[\s*\{\s*"')
_JSON_LINES = re.compile(r'\{|[^\n]*\n\{\s*"')
_XML = re.compile(rb"(\xef\xbb\xbf)?\s*<(\?xml|!|[A-Za-z][\w:]*(\s+[\w:]+=|>\s*<))")
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs"}


@dataclass
class InputTable:
    """An input with either `frames`, which have a LINE column, or `events`: (line, JSON text or dict) pairs."""

    name: str
    report: ReadReport
    unit: str = "row"
    container: str = "data frame"
    # For JSON, the keys of the sampled events after unwrapping any envelope.
    columns: Sequence[str] = ()
    frames: Iterable[pl.DataFrame] | None = None
    events: Iterable[tuple[int, Any]] = ()

    def iter_rows(self) -> Iterator[tuple[int, Any]]:
        """Yield (line, row) pairs from `frames` or `events`."""
        if self.frames is None:
            return iter(self.events)
        return chain.from_iterable(map(iter_frame_rows, self.frames))

    def format_location(self, line: int) -> str:
        return f"{self.name} {self.unit} {line}"

    def reject_row(self, line: int, error: Rejected) -> None:
        self.report.add_reject(self.format_location(line), error)

    def reject_unparsed_row(self, line: int, error: Rejected) -> None:
        self.report.rows += 1
        self.reject_row(line, error)

    def format_columns(self) -> str:
        return ", ".join(repr(name[:40]) for name in self.columns[:40]) or "none"


def iter_frame_rows(frame: pl.DataFrame) -> Iterator[tuple[int, dict[str, Any]]]:
    cells = cast_times_to_text(frame.drop(LINE))
    # Faster than polars' named rows, which are built in a Python loop.
    rows = map(dict, map(zip, repeat(cells.columns), cells.iter_rows()))
    return zip(frame[LINE].to_list(), rows, strict=True)


@contextmanager
def open_table(path: Path, settings: InputSettings, report: ReadReport) -> Iterator[InputTable]:
    table = InputTable(str(path), report)
    with open_decompressed(path) as stream:
        if has_magic_bytes(stream, b"PAR1"):
            try:
                _attach_parquet(table, path, stream)
                yield _validate_column_names(table)
            except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
                problem = str(error).partition("\n")[0]
                raise UserError(f"{path} is damaged Parquet: {problem}. Export it again.") from None
            return
        is_xml = _XML.match(stream.read(1_000))
        stream.seek(0)
        if is_xml:
            _attach_events(
                table, "Google Merchant feed", "item", enumerate(iter_feed_items(table.name, stream), 1)
            )
            yield table
            return
        blocks = iter_text_blocks(path, stream, settings.encoding)
        first = next(blocks, "")
        start = first[:10_000].lstrip()
        if not start:
            raise UserError(f"{path} is empty. Check that the export finished.")
        blocks = chain([first], blocks)
        if _JSON_ARRAY.match(start):
            _attach_events(table, "JSON array", "element", _iter_array_elements(table, blocks))
        elif _JSON_LINES.match(start):
            _attach_events(table, "JSON Lines", "line", _iter_json_lines(table, blocks))
        else:
            text = DelimitedReader(table.name, blocks, settings, table.reject_unparsed_row, report.add_note)
            table.container = (
                f"text separated by {_SEPARATOR_NAMES.get(text.separator, repr(text.separator))}"
            )
            table.unit, table.columns, table.frames = "line", text.columns, text.iter_frames()
        yield _validate_column_names(table)


def _validate_column_names(table: InputTable) -> InputTable:
    # polars would interpret such a name as a regular expression.
    for name in table.columns if table.frames else ():
        if name.startswith("^") and name.endswith("$"):
            raise UserError(
                f"{table.name}: a column's name cannot start with ^ and end with $. Rename {name!r}."
            )
    return table


def build_frame_table(frame: Any, report: ReadReport) -> InputTable:
    """Wrap a polars or pandas `frame` in an `InputTable`."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, pl.DataFrame):
        if not hasattr(frame, "notna"):
            raise UserError(f"Expected a polars or pandas data frame, not {type(frame).__name__}.")
        frame = pl.DataFrame({str(name): convert_pandas_column(column) for name, column in frame.items()})
    frames = _add_line_numbers(frame.iter_slices(BATCH_ROWS))
    return _validate_column_names(InputTable("data frame", report, columns=frame.columns, frames=frames))


def _attach_parquet(table: InputTable, path: Path, stream: IO[bytes]) -> None:
    with path.open("rb") as file:
        source = path.resolve() if has_magic_bytes(file, b"PAR1") else stream.read()
    scan = pl.scan_parquet(source, glob=False, hive_partitioning=False)
    total = scan.select(pl.len()).collect().item()
    table.container, table.columns = "Parquet", scan.collect_schema().names()
    table.frames = _add_line_numbers(
        scan.slice(start, BATCH_ROWS).collect() for start in range(0, total, BATCH_ROWS)
    )


def _add_line_numbers(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    first = 1
    for frame in frames:
        lines = pl.int_range(first, first + len(frame), eager=True).alias(LINE)
        yield pl.DataFrame([*map(cast_inexact_numbers, frame), lines])
        first += len(frame)


def _attach_events(table: InputTable, container: str, unit: str, events: Iterator[tuple[int, Any]]) -> None:
    table.container, table.unit = container, unit
    sample = [event for _, event in zip(range(_SAMPLED_EVENTS), events, strict=False)]
    keys: dict[str, Any] = {}
    for _, text in sample:
        event = text if isinstance(text, dict) else _try_decode_json(text)
        if isinstance(event, dict):
            row = unwrap_envelope(event).row
            keys |= row if isinstance(row, dict) else {}
    table.columns, table.events = list(keys), chain(sample, events)


def _try_decode_json(text: str | bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return None


def _iter_json_lines(table: InputTable, blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    first = 1
    for block in blocks:
        *lines, unterminated = block.split("\n")
        yield from ((number, line) for number, line in enumerate(lines, first) if line.strip())
        first += len(lines)
        if _try_decode_json(unterminated) is not None:
            yield first, unterminated
        elif unterminated.strip():
            table.reject_unparsed_row(first, TRUNCATED_LINE)


def _iter_array_elements(table: InputTable, blocks: Iterator[str]) -> Iterator[tuple[int, bytes]]:
    parts, size = [], 0
    for block in blocks:
        parts.append(block)
        if (size := size + len(block)) > MAX_JSON_ARRAY_CHARACTERS:
            raise UserError(
                f"{table.name}: a JSON array is read whole, up to 256 MB. Write JSON Lines instead."
            )
    try:
        elements = msgspec.json.decode("".join(parts), type=list[msgspec.Raw])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{table.name} is not a valid JSON array: {error}. Export it again.") from None
    yield from enumerate(map(bytes, elements), 1)
