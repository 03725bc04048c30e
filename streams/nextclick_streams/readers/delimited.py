"""Parses CSV and TSV into text frames with line numbers. Every dropped non-blank row is reported as a reject."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice

import polars as pl

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.names import CLICK_NAMES, ColumnNames
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import Rejected
from nextclick_streams.readers.files import MAX_LINE_CHARACTERS
from nextclick_streams.readers.headers import MAX_TITLE_LINES, find_header

LINE = "\0line"
TRUNCATED_LINE = Rejected("the last line stops short; the file may be incomplete", "cut-off line")
_INTEGRAL_FLOAT = r"^(0|-?[1-9][0-9]*)\.0$"
_QUOTED_PREFIX = re.compile(r'"(?:[^"]|"")*"?')
_HEXADECIMAL = re.compile("[0-9a-f-]+", re.IGNORECASE)
# Shorter ids may be numbers or codes of variable width.
_MIN_HASH_CHARACTERS = 24

# An HTML product description can exceed the csv module's default limit.
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


class DelimitedReader:
    def __init__(
        self,
        name: str,
        blocks: Iterator[str],
        settings: InputSettings,
        reject: Callable[[int, Rejected], None],
        note: Callable[[str], None],
    ) -> None:
        self._name, self._reject, self._note = name, reject, note
        lines = next(blocks).split("\n", MAX_TITLE_LINES)
        skipped, self.separator, self._width, self._positions = find_header(
            name, lines[:MAX_TITLE_LINES], settings
        )
        self.columns = list(self._positions)
        times = ColumnNames(self.columns).resolve_paths(
            settings.timestamp or tuple(CLICK_NAMES["timestamp"].split())
        )
        self._ends_in_time = (self.columns[-1] if self.columns else "",) in times
        self._blocks = chain(["\n".join(lines[skipped:])], blocks)
        self._next_line = skipped + 1
        self._unterminated = self._has_literal_quotes = False

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        float_columns: dict[str, bool] = {}
        for block in filter(None, self._blocks):
            rows = (
                self._split_quoted_block(block)
                if self._has_quoted_cell(block)
                else self._split_unquoted_block(block)
            )
            cells = pl.col("cells").list
            columns = {name: cells.get(index).str.strip_chars() for name, index in self._positions.items()}
            frame = self._filter_malformed_rows(rows).select(
                LINE, *(cell.alias(name) for name, cell in columns.items())
            )
            # pandas writes 12 as 12.0 in a column with missing values. The column's first block determines this.
            for name in columns:
                if name not in float_columns and len(non_empty := frame[name].filter(frame[name] != "")):
                    float_columns[name] = (
                        non_empty.head(100).str.contains(_INTEGRAL_FLOAT).all()
                        and non_empty.str.contains(_INTEGRAL_FLOAT).all()
                    )
                    if float_columns[name]:
                        self._note(f"Column {name!r} writes whole numbers like 12.0. They are read as 12.")
            yield frame.with_columns(
                frame[name].str.replace(_INTEGRAL_FLOAT, "$1")
                for name, floats in float_columns.items()
                if floats
            )

    def _has_quoted_cell(self, block: str) -> bool:
        # MovieLens uses :: as separator, without quoting.
        return '"' in block and len(self.separator) == 1

    def _strip_final_newline(self, block: str) -> str:
        self._unterminated = not block.endswith("\n")
        return block.removesuffix("\n")

    def _split_unquoted_block(self, block: str) -> pl.DataFrame:
        lines = pl.Series([self._strip_final_newline(block)]).str.split("\n")[0]
        first, self._next_line = self._next_line, self._next_line + len(lines)
        line_numbers = pl.int_range(first, self._next_line, eager=True)
        return pl.DataFrame({LINE: line_numbers, "cells": lines.str.split(self.separator)})

    def _split_quoted_block(self, block: str) -> pl.DataFrame:
        pending = deque(self._strip_final_newline(block).split("\n"))

        def iter_lines() -> Iterator[str]:
            while pending:
                self._next_line += 1
                yield pending.popleft() + "\n"
                # The reader requests more lines only inside a quoted cell that spans blocks.
                if not pending and (more := next(self._blocks, "")):
                    pending.extend(self._strip_final_newline(more).split("\n"))

        reader = csv.reader(iter_lines(), delimiter=self.separator, strict=True, skipinitialspace=True)
        line_numbers, rows = [], []
        while pending:
            line = self._next_line
            if (
                self.separator == "\t"
                and '"' in pending[0]
                and (literal := self._split_literal_cells(pending))
            ):
                self._next_line += 1
                pending.popleft()
                rows.append(literal)
                line_numbers.append(line)
                continue
            try:
                rows.append(next(reader))
                line_numbers.append(line)
            except csv.Error as error:
                if self._next_line > line + 1:
                    raise UserError(
                        f"{self._name} line {line}: a quote opens here and swallows the lines after it "
                        f"({error}). Close or remove it."
                    ) from None
                broken = Rejected(f"the row is not valid CSV: {error}", "bad quoting")
                self._reject(line, TRUNCATED_LINE if self._unterminated and not pending else broken)
        # Joining and splitting is many times faster than building a column from lists.
        cells = pl.Series(["\r".join(row) for row in rows], dtype=pl.String).str.split("\r")
        return pl.DataFrame({LINE: pl.Series(line_numbers, dtype=pl.Int64), "cells": cells})

    def _split_literal_cells(self, lines: deque[str]) -> list[str] | None:
        """Split the first of the tab-separated `lines` if its quotes are literal, as in unquoted feeds.

        Return None if it starts a valid CSV record.
        """
        cells = lines[0].split("\t")
        if len(cells) != self._width:
            return None
        reader = csv.reader(
            (f"{line}\n" for line in lines), delimiter="\t", strict=True, skipinitialspace=True
        )
        try:
            is_valid = len(next(reader)) == self._width
        except csv.Error:
            # Unless the last cell continues in the next block.
            is_valid = reader.line_num == len(lines) and bool(_QUOTED_PREFIX.fullmatch(cells[-1]))
        spanned_lines = list(islice(lines, reader.line_num))
        if (
            is_valid
            and len(spanned_lines) > 1
            and all(line.count("\t") == self._width - 1 for line in spanned_lines)
        ):
            # Either one cell has tabs and line breaks, or a stray quote pairs with one in a later row.
            has_inner_rows = (
                any(line[0] != "\t" for line in spanned_lines[1:-1]) and spanned_lines[-1][0] != "\t"
            )
            is_valid = not (self._has_literal_quotes or has_inner_rows)
            if is_valid:
                self._note(
                    f"{self._name} line {self._next_line}: a quoted cell spans lines that could be rows of their "
                    "own. It is read as one cell; if they are rows, remove the quote."
                )
        self._has_literal_quotes |= not is_valid
        return None if is_valid else cells

    def _filter_malformed_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        cells = pl.col("cells").list
        # Only rows with an empty first cell can be blank, and they are rare.
        blank_candidates = rows.filter(cells.first().fill_null("").str.strip_chars() == "")
        blank = blank_candidates.filter(cells.join("").str.strip_chars() == "")[LINE]
        malformed = rows.filter((cells.len() != self._width) & ~pl.col(LINE).is_in(blank.implode()))
        malformed = malformed.filter(
            (cells.len() < self._width) | (cells.slice(self._width).list.join("").str.strip_chars() != "")
        )
        last_line = self._next_line - 1 if self._unterminated else None
        for line, count in malformed.select(LINE, cells.len()).iter_rows():
            reason = f"the row has {count} cells where the header has {self._width}"
            self._reject(
                line, TRUNCATED_LINE if line == last_line else Rejected(reason, "wrong number of cells")
            )
        if len(blank) or len(malformed):
            rows = rows.filter(~pl.col(LINE).is_in(pl.concat([blank, malformed[LINE]]).implode()))
        if len(rows) and rows[LINE][-1] == last_line and self._is_last_cell_truncated(rows["cells"]):
            self._reject(rows[LINE][-1], TRUNCATED_LINE)
            return rows.head(-1)
        return rows

    def _is_last_cell_truncated(self, rows: pl.Series) -> bool:
        """Return whether the last cell is a timestamp, UUID or hash that is shorter than those of the preceding
        rows.
        """
        *others, last = rows.tail(1_000).list.get(self._width - 1).to_list()
        widths = set(map(len, others))
        if len(widths) != 1 or not 0 < len(last) < min(widths):
            return False
        if self._ends_in_time:
            return len(set(others)) > 1
        return min(widths) >= _MIN_HASH_CHARACTERS and all(map(_HEXADECIMAL.fullmatch, (*others, last)))
