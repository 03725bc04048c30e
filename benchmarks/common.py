"""Data paths and number formatting shared by the benchmarks."""

import os
import platform
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("NEXTCLICK_DATA", ROOT.parent / "shared" / "data"))


def format_number(value: float) -> str:
    """Format `value` with three significant digits, never in exponent notation."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def format_median_range(values: Sequence[float], unit: str = "") -> str:
    """Format the median of `values`, followed by their range in parentheses."""
    median = f"{format_number(statistics.median(values))}{unit}"
    return (
        median
        if len(values) == 1
        else f"{median} ({format_number(min(values))} to {format_number(max(values))})"
    )


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format the ratio of the medians, followed by the minimum and maximum pairwise ratio in parentheses."""
    median = statistics.median(numerators) / statistics.median(denominators)
    if len(numerators) == len(denominators) == 1:
        return f"{format_number(median)}x"
    lowest, highest = min(numerators) / max(denominators), max(numerators) / min(denominators)
    return f"{format_number(median)}x ({format_number(lowest)} to {format_number(highest)})"


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table. Each row is flushed when produced, so that a slow benchmark shows progress."""
    print_row(header)
    print_row("---" for _ in header)
    for row in rows:
        print_row(row)


def describe_machine() -> str:
    return (
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"load {os.getloadavg()[0]:.1f} at the start"
    )
