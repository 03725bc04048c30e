"""`nextclick tune`"""

import json as json_text
from pathlib import Path
from typing import Annotated

from typer import Option

from nextclick.cli import options, task_options
from nextclick.settings import load_settings
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError

MAX_PRINTED_TRIALS = 10


def run_command(
    clicks: task_options.Clicks,
    protocol: task_options.Protocol = "split",
    goal: task_options.Goal = None,
    trials: Annotated[int, Option("--trials", min=1, max=100_000, help="How many settings to try.")] = 20,
    search: Annotated[
        list[str] | None,
        Option(
            "--search",
            metavar="KEY=LOW..HIGH|A,B",
            help="A setting to search. Default: the model's main ones.",
        ),
    ] = None,
    seeds: task_options.Seeds = 1,
    new_items: task_options.NewItems = Task.new_items,
    items: options.Items = None,
    out: Annotated[
        Path | None, Option("--out", metavar="FILE.toml", help="Write the best settings here.")
    ] = None,
    json: options.Json = False,
    config: options.Config = None,
    format_: options.Format = None,
    model: options.Model = None,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Search for better settings on validation data. The test clicks play no part."""
    from nextclick import terminal
    from nextclick.offline.evaluation import tuning
    from nextclick.offline.outputs import open_staged_outputs

    settings = load_settings(config, format=format_, model=model, seed=seed, device=device, set=set_)
    if invalid_searches := [text for text in search or () if "=" not in text]:
        raise UserError(
            f"--search {invalid_searches[0]} has no values. Write it like model.neighbours=20..500."
        )
    space = {key: values for key, _, values in (text.partition("=") for text in search or ())}
    task = Task(protocol, goal, new_items=new_items)
    with open_staged_outputs({"--out": out}, [*clicks, items, config]) as files:
        result = tuning.tune_settings(
            clicks, items, settings, task, trials, space, seeds, terminal.print_status
        )
        if out:
            best = {"model.name": model or settings.model.name} | result.best.changes
            lines = (f"{key} = {json_text.dumps(value, ensure_ascii=False)}\n" for key, value in best.items())
            files["--out"].write("".join(lines).encode())

    ranked = sorted(result.trials, key=lambda trial: -trial.score)
    if json:
        for trial in ranked:
            print(json_text.dumps({"metric": result.metric, "score": trial.score, "settings": trial.changes}))
        return
    rows = [
        [
            " ".join(f"{key}={value}" for key, value in trial.changes.items()) or "as given",
            terminal.format_percent(trial.score),
        ]
        for rank, trial in enumerate(ranked)
        if rank < MAX_PRINTED_TRIALS or not trial.changes
    ]
    note = "The best of many trials is partly luck. Measure it with `nextclick evaluate --seeds 5`."
    terminal.print_table(
        terminal.TextTable(
            "On validation data", ["Settings", terminal.format_metric_title(result.metric)], rows, note
        )
    )
