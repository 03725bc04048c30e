"""Measures FAPAT and CSPM training throughput on one core: Diginetica, the full catalogue, patterns enabled."""

import time

from benchmarks.common import DATA, format_median_range, print_table
from nextclick.roles.learner import SHED_BACKLOG
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import load_settings
from nextclick_online_model.neural.training.threads import use_single_thread
from nextclick_online_model.neural.training.trainer import Trainer
from nextclick_simulator.datasets import read_inputs
from nextclick_simulator.protocols import ClickLog
from nextclick_simulator.task import Task

ROUNDS, TARGETS = 3, 40_000


def measure_targets_per_second(model_name: str) -> list[float]:
    """Return the rate of each round. A round samples new sessions, and includes batching and pattern retrieval."""
    runtime = EmbeddedRuntime(load_settings(model=model_name, device="cpu"))
    dataset_directory = DATA / "diginetica"
    source, entries = read_inputs(
        [dataset_directory / "clicks.parquet"], dataset_directory / "items.parquet", runtime.settings.input
    )
    runtime.worker.catalog.upsert_entries(entries)
    runtime.learner.learn_sessions(
        ClickLog(source.collect_frame()).build_rounds(Task("split"))[0].learn.to_sessions(),
        backlog=SHED_BACKLOG,
    )
    trainer, rates = Trainer(model_name, runtime.settings.model, 0), []
    trainer.reset_replay_buffer(runtime.learner.version.model.log.get_sessions())
    with use_single_thread():
        for _ in range(1 + ROUNDS):
            started = time.perf_counter()
            trainer.train_windows(
                trainer.replay_buffer.sample_windows(TARGETS, trainer.random, 1.0),
                runtime.learner.version.item_metadata,
            )
            rates.append(TARGETS / (time.perf_counter() - started))
    return rates[1:]


if __name__ == "__main__":
    print_table(
        ["Model", "Targets/s"],
        ([name, format_median_range(measure_targets_per_second(name))] for name in ("fapat", "cspm")),
    )
