"""Prints the rows of docs/reference/accuracy.md: all, or those named as arguments, such as `retail-return/no-history`.

Results are cached in .cache/accuracy, so that rows can share a run. `--fresh` ignores the cache.
"""

import argparse
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.common import DATA, ROOT, print_row
from nextclick.evaluation import Evaluation, Task, evaluate
from nextclick.settings import load_settings
from nextclick_simulator.protocols import AMONG_NEW

CACHE_DIRECTORY = ROOT / ".cache" / "accuracy"
VIEW_GOAL = "goal=view"


@dataclass(frozen=True)
class Benchmark:
    dataset: str
    task: Task

    def get_input_paths(self) -> tuple[list[Path], Path | None]:
        items = DATA / self.dataset / "items.parquet"
        return [DATA / self.dataset / "clicks.parquet"], items if items.exists() else None

    def run_evaluation(self, *changes: str, validation: bool = False) -> Evaluation:
        """Evaluate with the setting assignments `changes`. `VIEW_GOAL` changes the queries' goal instead."""
        task = replace(self.task, validation=validation or self.task.validation)
        if VIEW_GOAL in changes:
            task = replace(task, goal="view")
        assignments = [change for change in changes if change != VIEW_GOAL]
        settings = load_settings(device="cpu", set=assignments)
        return evaluate(*self.get_input_paths(), {"model": settings}, task)


BENCHMARKS = {
    "retail-return": Benchmark("online-retail", Task("return-visit")),
    "brands-return": Benchmark("alibaba-brands", Task("return-visit")),
    "brands-purchase": Benchmark("alibaba-brands", Task("return-visit", "purchase")),
    "brands-next-purchase": Benchmark("alibaba-brands", Task("split", "purchase")),
    "retail-order": Benchmark("online-retail", Task("rest-of-order")),
    "merch-cart": Benchmark("merch-store", Task("next-cart")),
    "merch-purchase": Benchmark("merch-store", Task("next-purchase")),
    "beauty-new": Benchmark("beauty", Task("new-items")),
    "beauty-last": Benchmark("beauty", Task("last-item")),
    "diginetica": Benchmark("diginetica", Task("split")),
    "tmall": Benchmark("tmall", Task("split")),
    "yoochoose": Benchmark("yoochoose64", Task("split")),
    **{
        f"miasrec-{name}": Benchmark(f"miasrec-{name}", Task("split", skip_valid=True))
        for name in ("tmall", "diginetica", "yoochoose")
    },
    "diginetica-weeks": Benchmark("diginetica-weeks", Task("periods")),
    "yoochoose-days": Benchmark("yoochoose-days", Task("periods")),
}
CHANGES = {
    "no-history": "model.history=false",
    "no-events": "model.event_context=false",
    "no-content": "model.content=false",
    "no-network": "model.neural=none",
    "no-patterns": "model.patterns=false",
    "view-goal": VIEW_GOAL,
    "neighbours": "model.name=neighbours",
    "repeat": "model.name=repeat",
}
ROWS = [
    *BENCHMARKS,
    *(f"{name}/no-history" for name in ("retail-return", "brands-return", "brands-purchase", "retail-order")),
    *(f"{name}/neighbours" for name in ("retail-return", "brands-return", "brands-purchase")),
    *(f"{name}/no-content" for name in ("retail-order", "beauty-new", "beauty-last")),
    *(
        f"{name}/{model}"
        for name in ("diginetica", "tmall", "yoochoose")
        for model in ("neighbours", "repeat")
    ),
    *(f"merch-{name}/{change}" for name in ("cart", "purchase") for change in ("view-goal", "neighbours")),
    "brands-next-purchase/no-events",
    "tmall/no-patterns",
]


def load_or_run_evaluation(row: str, fresh: bool, validation: bool) -> Evaluation:
    name, _, change = row.partition("/")
    path = CACHE_DIRECTORY / f"{name}.{change}{'.validation' * validation}.pickle"
    if fresh or not path.exists():
        evaluation = BENCHMARKS[name].run_evaluation(
            *([CHANGES[change]] if change else []), validation=validation
        )
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(evaluation))
    return pickle.loads(path.read_bytes())


def format_headline_metrics(evaluation: Evaluation, slice_name: str = "all") -> str:
    metrics = evaluation.metrics("model", slice_name)
    return " / ".join(f"{100 * (metrics[name] or 0):.2f}" for name in evaluation.headline_metrics)


def build_row(row: str, fresh: bool, validation: bool) -> list[str]:
    """Return the cells of `row`. An ablation is compared with the default model on the same targets."""
    evaluation, slices = load_or_run_evaluation(row, fresh, validation), []
    for slice_name in ("non-repeat", "purchase", AMONG_NEW):
        if slice_name in evaluation.targets.slices and evaluation.targets.slices[slice_name].any():
            slices.append(f"{slice_name}: {format_headline_metrics(evaluation, slice_name)}")
    if "/" in row:
        default = load_or_run_evaluation(row.partition("/")[0], fresh=False, validation=validation).models[
            "model"
        ]
        interval = replace(evaluation, models=evaluation.models | {"default": default}).compare(
            "model", "default"
        )
    else:
        interval = evaluation.compute_interval("model")
    mean, low, high = (100 * (value or 0) for value in (interval.mean, interval.low, interval.high))
    interval_text = f"{mean:+.2f} ({low:+.2f} to {high:+.2f})" if "/" in row else f"± {(high - low) / 2:.2f}"
    return [
        f"`{row}`",
        " / ".join(evaluation.headline_metrics),
        format_headline_metrics(evaluation),
        interval_text,
        "; ".join(slices),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="BENCHMARK[/CHANGE]")
    parser.add_argument("--fresh", action="store_true")
    parser.add_argument("--validation", action="store_true", help="score on validation data, for tuning")
    options = parser.parse_args()
    for row in options.rows:
        name, _, change = row.partition("/")
        if name not in BENCHMARKS or (change and change not in CHANGES):
            parser.error(
                f"{row}: the benchmarks are {', '.join(BENCHMARKS)}; the changes {', '.join(CHANGES)}"
            )
    for row in options.rows:
        print_row(build_row(row, options.fresh, options.validation))


if __name__ == "__main__":
    main()
