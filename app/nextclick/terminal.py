"""Terminal tables and progress reporting. Results go to stdout, progress to stderr."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rich import box, progress, table
from rich.console import Console
from rich.text import Text

LOG_INTERVAL_SECONDS = 5.0
# Control characters in user input are replaced, to prevent terminal escape injection.
_CONTROL_REPLACEMENTS = dict.fromkeys((*range(32), *range(127, 160)), "?")


class TextTable(NamedTuple):
    """A table of strings. The first `label_column_count` columns are left-aligned, the others right-aligned."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    label_column_count: int = 1


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.2f}"


def format_metric_title(metric: str) -> str:
    name, _, cutoff = metric.partition("@")
    return f"{name.upper() if name in ('hr', 'mrr', 'ndcg') else name.capitalize()}@{cutoff}"


def print_line(line: str = "", style: str = "", *, stderr: bool = False) -> None:
    Console(stderr=stderr, soft_wrap=True).print(Text(line.translate(_CONTROL_REPLACEMENTS), style))


def print_status(line: str) -> None:
    print_line(line, stderr=True)


def print_warnings(lines: Iterable[str]) -> None:
    for line in lines:
        print_line(line, "yellow", stderr=True)


def print_table(content: TextTable) -> None:
    rich_table = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column_index, name in enumerate(content.header):
        rich_table.add_column(
            Text(name.translate(_CONTROL_REPLACEMENTS)),
            justify="left" if column_index < content.label_column_count else "right",
        )
    for row in content.rows:
        rich_table.add_row(*(Text(cell.translate(_CONTROL_REPLACEMENTS)) for cell in row))
    print_line()
    print_line(content.title, "bold")
    Console(width=10_000).print(rich_table)  # A wide console prevents truncated values.
    if content.note:
        print_line(content.note, "dim")


@contextmanager
def track_click_progress(label: str, total: int, unit: str = "clicks") -> Iterator[Callable[[int], None]]:
    """Yield a callback that advances a progress bar or, without a terminal, logs every `LOG_INTERVAL_SECONDS`."""
    console = Console(stderr=True)
    if console.is_interactive:
        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=total)
            yield lambda click_count: bar.advance(task, click_count)
        return

    processed_count, last_log_time = 0, time.monotonic()

    def advance_progress(click_count: int) -> None:
        nonlocal processed_count, last_log_time
        processed_count += click_count
        if time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print_status(f"{label}: {processed_count:,} of {total:,} {unit}")

    print_status(f"{label}: {total:,} {unit}")
    yield advance_progress
