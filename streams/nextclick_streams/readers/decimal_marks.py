"""Infers the decimal mark of a table, which one program wrote in one locale."""

from collections.abc import Iterable

import polars as pl

from nextclick_streams.mapping.amounts import DecimalMark, infer_decimal_mark, is_ambiguous_amount
from nextclick_streams.readers.report import ReadReport

_NOTE_PREFIX = "Amounts such as"


def infer_table_decimal_mark(
    frame: pl.DataFrame, columns: Iterable[str], report: ReadReport
) -> DecimalMark | None:
    """Return the mark of the amounts in `columns`. If they are all ambiguous, add a note and return None."""
    texts = [
        text
        for name in columns
        if frame.schema[name] == pl.String
        for text in frame[name].drop_nulls().unique(maintain_order=True)
    ]
    mark = infer_decimal_mark(texts)
    has_note = any(note.startswith(_NOTE_PREFIX) for note in report.notes)
    if not mark and not has_note and (example := next(filter(is_ambiguous_amount, texts), None)):
        report.add_note(
            f"{_NOTE_PREFIX} {example!r} are ambiguous, and are read with a decimal point. "
            'For a decimal comma, set input.decimal_mark to ",".'
        )
    return mark
