"""`nextclick replay`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nextclick.cli import options, task_options
from nextclick.settings import Settings, load_settings
from nextclick_streams.errors import UserError


def run_command(
    clicks: Annotated[list[Path], Argument(help="Files of clicks: Parquet, CSV, TSV or JSON Lines.")],
    items: options.Items = None,
    force: options.Force = False,
    out: options.Out = None,
    report: options.Report = None,
    html: Annotated[
        Path | None,
        Option(
            "--html", metavar="FILE.html", help="Save the dashboard, or a comparison's report, as one file."
        ),
    ] = None,
    csv: task_options.Csv = None,
    latex: task_options.Latex = None,
    state: options.State = None,
    kafka: Annotated[
        str | None,
        Option("--kafka", metavar="HOST:PORT", help="Only produce the clicks and items to Kafka."),
    ] = None,
    speed: Annotated[
        float | None,
        Option(
            "--speed",
            metavar="X",
            help="With --kafka: play X times as fast as it happened. Default: at once.",
        ),
    ] = None,
    config: options.Config = None,
    format_: options.Format = None,
    models: Annotated[
        list[str] | None,
        Option(
            "--model", metavar="NAME", help="The model. Default: hybrid. Several are compared in one pass."
        ),
    ] = None,
    seeds: task_options.Seeds = 1,
    exclude: options.Exclude = None,
    window: options.Window = None,
    min_support: options.MinSupport = None,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Stream a file through the system: answer each click, score the answer, then learn."""
    overrides: dict[str, Any] = {
        "format": format_,
        "exclude": exclude,
        "window": window,
        "min_support": min_support,
        "seed": seed,
        "device": device,
    }
    outputs = {"--out": out, "--report": report, "--html": html}
    if (
        seeds != 1
        or csv
        or latex
        or len(models or ()) > 1
        or (models and not set(", ").isdisjoint(models[0]))
    ):
        if state or kafka:
            raise UserError("A comparison keeps no state and sends nothing. Leave out --state and --kafka.")
        from nextclick.cli.compare import run_replay_comparison

        by_name = task_options.load_settings_by_name(models, config, overrides, set_ or [])
        run_replay_comparison(
            clicks, items, config, by_name, seeds, outputs | {"--csv": csv, "--latex": latex}
        )
        return
    overrides |= {"model": models[0] if models else None, "set": set_}
    if kafka is None:
        if speed is not None:
            raise UserError("--speed paces the clicks sent to Kafka. Add --kafka HOST:PORT, or leave it out.")
        _replay_embedded(clicks, items, force, outputs, state, config, overrides)
        return
    for option, value in (outputs | {"--state": state}).items():
        if value:
            raise UserError(
                f"With --kafka, replay only produces, and `nextclick run` answers. Leave out {option}."
            )
    if speed is not None and not speed > 0:
        raise UserError(f"--speed is {speed:g}. Give a number above 0, such as 60 for an hour a minute.")
    _produce_to_kafka(clicks, items, load_settings(config, **overrides), kafka, speed, force)


def _replay_embedded(
    paths: list[Path],
    items: Path | None,
    force: bool,
    outputs: dict[str, Path | None],
    state: Path | None,
    config: Path | None,
    overrides: dict[str, Any],
) -> None:
    from nextclick.offline.outputs import open_staged_outputs
    from nextclick.offline.replay.checkpointing import ReplayCheckpointer
    from nextclick.offline.replay.runner import ReplayRunner
    from nextclick.offline.replay.tables import print_replay_report
    from nextclick.runtimes.embedded import EmbeddedRuntime
    from nextclick.state.directory import StateDirectory
    from nextclick.terminal import print_warnings
    from nextclick_simulator.datasets import read_inputs

    state_directory = StateDirectory(state) if state else None
    settings = (
        state_directory.resolve_settings(config, **overrides)
        if state_directory
        else load_settings(config, **overrides)
    )
    # The output files are replaced only if the whole block succeeds.
    with open_staged_outputs(outputs, [*paths, items, config]) as files, ExitStack() as stack:
        source, entries = read_inputs(paths, items, settings.input)
        print_warnings(source.report.get_warnings())
        runtime = (
            stack.enter_context(state_directory).open_runtime(settings)
            if state_directory
            else EmbeddedRuntime(settings)
        )
        resumption = state_directory and ReplayCheckpointer(state_directory, runtime, source)
        if entries:
            runtime.worker.catalog.replace_entries(entries, force)
        runtime.worker.engine.validate_settings()
        run, out = ReplayRunner(runtime), files.get("--out")
        if resumption:
            if out and (path := outputs["--out"]):
                resumption.resume_output(out, path)
            stack.enter_context(resumption.defer_stop_signals())
            run.process_chunks(
                resumption.iter_new_chunks(),
                source.total - resumption.resumed_at,
                out,
                resumption.record_batch,
            )
            run.notes += resumption.build_notes()
            run.skipped_count = resumption.resumed_at + resumption.duplicate_count
        else:
            run.process_chunks(source.iter_labelled_chunks(), source.total, out)
        report = run.write_reports(files, source.digest, items, source.report)
        if resumption:
            runtime.learner.version.flush_updates()  # or publishing would flush a copy of the model
            resumption.save_checkpoint(source.total)
    print_warnings(report["notes"])
    print_replay_report(report, runtime)


def _produce_to_kafka(
    paths: list[Path],
    items: Path | None,
    settings: Settings,
    bootstrap: str,
    speed: float | None,
    force: bool,
) -> None:
    from collections.abc import Iterator

    from nextclick.runtimes.kafka.cluster.producer import produce_events
    from nextclick.terminal import print_line, print_warnings, track_click_progress
    from nextclick_simulator.datasets import read_inputs
    from nextclick_streams.events import Click

    source, entries = read_inputs(paths, items, settings.input)
    print_warnings(source.report.get_warnings())
    with track_click_progress("Producing", source.total) as advance:

        def iter_chunks_with_progress() -> Iterator[list[Click]]:
            for chunk in source.iter_chunks():
                yield chunk
                advance(len(chunk))

        produced_count = produce_events(
            settings, bootstrap, iter_chunks_with_progress(), entries, speed, force
        )
    print_line(f"Produced {produced_count:,} clicks and {len(entries):,} catalogue entries.")
