"""Helpers that write small click files and run commands on them."""

import json

import numpy as np
import polars as pl
import pytest

from nextclick.cli import main
from nextclick_simulator.synthetic import Shop

START = 1_700_000_000_000
HOUR = 3_600_000


def run_cli(*arguments):
    """Run `nextclick` with `arguments` in this process, and return the exit status."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code


def run_and_read_report(command, clicks, *options):
    report = clicks.with_name("report.json")
    assert run_cli(command, clicks, "--report", report, *options) == 0
    return json.loads(report.read_text())


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_sessions(path, sessions, *, start=START, apart=HOUR, **columns):
    """Write `sessions` as CSV, with clicks one second apart. Each of `columns` has one value per session."""
    rows = [
        {
            "session_id": f"s{start + n * apart}",
            "item_id": item,
            "timestamp": start + n * apart + 1_000 * step,
        }
        | {name: values[n] for name, values in columns.items()}
        for n, items in enumerate(sessions)
        for step, item in enumerate(items)
    ]
    pl.DataFrame(rows).write_csv(path)
    return path


def generate_random_sessions(count, items):
    return [[f"i{item}" for item in row] for row in np.random.default_rng(0).integers(items, size=(count, 5))]


def generate_shop_sessions(count):
    return [session.items for block in Shop(items=200).generate_sessions(count) for session in block]


def write_shop_items(path):
    pl.DataFrame(
        [{"item_id": entry.item_id, **entry.attributes} for entry in Shop(items=200).entries()]
    ).write_csv(path)
    return path
