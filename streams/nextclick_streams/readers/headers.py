"""Detects the separator and header of a delimited file."""

import csv
import re
from typing import NamedTuple

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.names import get_known_names
from nextclick_streams.mapping.presets import PRESETS
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import normalize_name
from nextclick_streams.mapping.vendors import VENDORS

MAX_COLUMNS = 2_000
MAX_TITLE_LINES = 50
_MAX_HEADER_CHARACTERS = 100_000
_SEPARATORS = ",;\t|"
_RATINGS = ["user_id", "item_id", "rating", "timestamp"]
# The columns read from the 131 of Snowplow's enriched stream, by index.
_SNOWPLOW = {3: "collector_tstamp", 6: "event_id", 12: "user_id", 15: "domain_userid", 52: "contexts"}
_SNOWPLOW |= {58: "unstruct_event", 124: "derived_tstamp", 125: "event_vendor", 130: "true_tstamp"}
# Headerless formats detected from the first line: (pattern, separator, columns).
_HEADERLESS = (
    (r"\d+::\d+::[\d.]+::\d{9,10}", "::", _RATINGS),
    (r"\d+\t\d+\t[1-5]\t\d{9,10}", "\t", _RATINGS),
    (r"\d+::.+ \(\d{4}\)::[^:]*", "::", ["item_id", "title", "genres"]),
    (r"([^\t]*\t){3}\d{4}-[^\t]*(\t[^\t]*){127}", "\t", [_SNOWPLOW.get(n, "") for n in range(131)]),
)


class DelimitedHeader(NamedTuple):
    # Number of lines before the first data row.
    lines: int
    separator: str
    width: int
    positions: dict[str, int]


def find_header(name: str, lines: list[str], settings: InputSettings) -> DelimitedHeader:
    """Detect the header in `lines`, the first lines of the file `name`."""
    known, length, separator, cells = _find_best_header(lines, settings)
    if settings.columns and known < 2:
        length, cells = 0, list(settings.columns)
    elif not known:
        for pattern, format_separator, columns in _HEADERLESS:
            if re.fullmatch(pattern, lines[0]):
                length, separator, cells = 0, format_separator, list(columns)
    while cells and not cells[-1]:
        cells.pop()
    if len(cells) > MAX_COLUMNS:
        raise UserError(f"{name}: more than {MAX_COLUMNS:,} columns. Export only those that are needed.")
    return DelimitedHeader(length, separator, len(cells), _map_column_indices(name, cells, settings))


def _find_best_header(lines: list[str], settings: InputSettings) -> tuple[int, int, str, list[str]]:
    """Return the row and separator with the most known column names, breaking ties by cell count."""
    if settings.separator is not None and (len(settings.separator) != 1 or settings.separator in '"\r\n\0'):
        raise UserError('input.separator: write one character other than a quote, such as ";" or "\\t".')
    known = get_known_names(settings) | {
        normalize_name(name) for preset in PRESETS.values() for name in preset.signature
    }
    known.update(
        normalize_name(name) for vendor in VENDORS for text in vendor.signatures for name in text.split()
    )
    lines = [line[:_MAX_HEADER_CHARACTERS] + "\n" for line in lines]
    best: tuple[tuple[int, int], int, str, list[str]] = (0, 0), 1, ",", []
    for start in range(len(lines)):
        for separator in settings.separator or _SEPARATORS:
            # A column name may contain a newline, but an unclosed quote belongs to a title line.
            reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells = [" ".join(cell.lstrip("\ufeff").split()) for cell in next(reader)]
            except csv.Error:
                continue
            score = len(known.intersection(map(normalize_name, cells))), sum(map(bool, cells))
            if score > best[0]:
                best = score, start + reader.line_num, separator, cells
    return best[0][0], *best[1:]


def _map_column_indices(name: str, cells: list[str], settings: InputSettings) -> dict[str, int]:
    known = get_known_names(settings)
    positions: dict[str, int] = {}
    for index, cell in enumerate(cells):
        if cell in positions and normalize_name(cell) in known:
            raise UserError(f"{name}: two columns are named {cell!r}. Rename or remove one.")
        if cell and "\0" not in cell:
            positions.setdefault(cell, index)
    return positions
