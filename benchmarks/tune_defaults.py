"""Compares the hybrid's constants with alternative values on validation data. Arguments select the constants.

`nextclick tune` searches the user-configurable settings.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from benchmarks.accuracy import BENCHMARKS, format_headline_metrics
from benchmarks.common import print_table
from nextclick_simulator.protocols import AMONG_NEW

# Constant name -> (values to try, benchmarks that it affects).
CONSTANTS = {
    "visits._REPLAYS": ([0, 8], ["retail-return", "brands-return", "brands-purchase"]),
    "visits._BOOST": ([0.25, 1.0], ["retail-order"]),
    "ranker._RATE": ([0.008], ["retail-return", "brands-return", "tmall"]),
    "ranker._HIDDEN": ([(96, 32)], ["retail-return", "brands-return"]),
    "conversions._BOOST": ([0.5, 1.2], ["merch-cart", "merch-purchase"]),
    "training._REPLAYS": ([0, 8], ["merch-cart", "merch-purchase"]),
    "content._BOOST": ([0.0, 8.0], ["beauty-last"]),
    "new_items._NETWORK_WEIGHT": ([0.35, 0.75], ["beauty-new"]),
    "new_items._SIMILARITY_WEIGHTS": (
        np.array([[0, 4, 8], [4, 4, 0], [1, 2, 3]], np.float32),
        ["beauty-new"],
    ),
    "new_items._NEW_ODDS": ([0.5, 2.0], ["beauty-new", "retail-order"]),
}


def measure_validation_score(name: str) -> str:
    benchmark = BENCHMARKS[name]
    evaluation = replace(benchmark, task=replace(benchmark.task, validation=True)).run_evaluation()
    return ", ".join(
        format_headline_metrics(evaluation, slice_name)
        for slice_name in ("all", AMONG_NEW)
        if slice_name in evaluation.targets.slices
    )


def measure_rows(constants: list[str]) -> Iterator[tuple[object, ...]]:
    for name in dict.fromkeys(name for constant in constants for name in CONSTANTS[constant][1]):
        yield name, "the defaults", "", measure_validation_score(name)
        for constant in constants:
            values, names = CONSTANTS[constant]
            for value in values if name in names else ():
                with patch(f"nextclick_online_model.hybrid.{constant}", value):
                    yield name, constant, value, measure_validation_score(name)


if __name__ == "__main__":
    print_table(
        ("Benchmark", "Constant", "Value", "Validation score"), measure_rows(sys.argv[1:] or list(CONSTANTS))
    )
