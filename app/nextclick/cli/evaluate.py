"""`nextclick evaluate`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from nextclick.cli import options, task_options
from nextclick.settings import Settings
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError


def run_command(
    clicks: task_options.Clicks,
    protocol: task_options.Protocol = "split",
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="NAME",
            help='Repeat it to compare with the first. Settings may follow: "fapat model.patterns=false".',
        ),
    ] = None,
    goal: task_options.Goal = None,
    validation: Annotated[
        bool,
        Option("--validation", help="Leave the test clicks out, and test on the end of the training clicks."),
    ] = False,
    skip_valid: Annotated[
        bool, Option("--skip-valid", help="Do not train on the clicks whose split is `valid`.")
    ] = False,
    seeds: task_options.Seeds = 1,
    new_items: task_options.NewItems = Task.new_items,
    items: options.Items = None,
    out: options.Out = None,
    report: options.Report = None,
    html: Annotated[
        Path | None,
        Option("--html", metavar="FILE.html", help="Save charts and tables here, as one file."),
    ] = None,
    csv: task_options.Csv = None,
    latex: task_options.Latex = None,
    json: Annotated[
        bool, Option("--json", help="Print the report as one line of JSON, and nothing else.")
    ] = False,
    state: Annotated[
        Path | None, Option("--state", metavar="DIR", help="Keep the trained model in this new folder.")
    ] = None,
    config: options.Config = None,
    format_: options.Format = None,
    exclude: Annotated[str | None, Option("--exclude", hidden=True)] = None,
    window: options.Window = None,
    min_support: options.MinSupport = None,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Measure models as papers do: train, freeze, and rank all items for each test question."""
    task = Task(protocol, goal, validation, new_items, skip_valid)
    if exclude not in (None, task.exclude):
        excluded = "nothing" if task.exclude == "none" else "the session's own items"
        raise UserError(f"The {protocol} protocol excludes {excluded}. `nextclick replay` takes --exclude.")
    overrides = {
        "format": format_,
        "window": window,
        "min_support": min_support,
        "seed": seed,
        "device": device,
    }
    settings_by_name = task_options.load_settings_by_name(models, config, overrides, set_ or [])

    import msgspec

    from nextclick import evaluation, terminal
    from nextclick.offline.evaluation.exports import write_reports
    from nextclick.offline.evaluation.tables import build_report_tables
    from nextclick.offline.outputs import open_staged_outputs
    from nextclick.runtimes.embedded import EmbeddedRuntime
    from nextclick.state.directory import StateDirectory
    from nextclick.state.settings_file import read_settings

    state_directory = StateDirectory(state) if state else None
    if state_directory and len(settings_by_name) > 1:
        raise UserError("--state keeps one model. Give one --model, or leave it out.")
    if state and read_settings(state):
        raise UserError(
            f"{state} already holds a model, which may have seen the test clicks. Name a new folder."
        )

    with ExitStack() as stack:
        outputs = {"--out": out, "--report": report, "--html": html, "--csv": csv, "--latex": latex}
        files = stack.enter_context(open_staged_outputs(outputs, [*clicks, items, config]))
        opened_runtimes: list[EmbeddedRuntime] = []

        def create_runtime(settings: Settings) -> EmbeddedRuntime:
            if state_directory is None:
                return EmbeddedRuntime(settings)
            opened_runtimes.append(stack.enter_context(state_directory).open_runtime(settings))
            return opened_runtimes[0]

        result = evaluation.evaluate(
            clicks,
            items,
            settings_by_name,
            task,
            files.get("--out"),
            terminal.print_status,
            create_runtime,
            seeds=seeds,
        ).report()
        write_reports(result, files)
        if state_directory:
            state_directory.save_runtime(opened_runtimes[0], publish=True)
    if json:
        print(msgspec.json.encode(result).decode())
    else:
        for table in build_report_tables(result):
            terminal.print_table(table)
