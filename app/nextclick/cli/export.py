"""`nextclick export`"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nextclick.cli import options
from nextclick.settings import MAX_K
from nextclick_streams.errors import UserError
from nextclick_streams.events import Context

if TYPE_CHECKING:
    import polars as pl

    from nextclick.roles.worker import Worker


def run_command(
    out: Annotated[Path, Option("--out", metavar="FILE", help="A .parquet, .csv or .jsonl file.")],
    state: options.State = None,
    kafka: options.Kafka = None,
    items: Annotated[bool, Option("--items", help="A list for each item, instead of each visitor.")] = False,
    placement: Annotated[
        str | None, Option("--placement", metavar="NAME", help="Use this placement.")
    ] = None,
    k: Annotated[int | None, Option("--k", min=1, max=MAX_K, help="The number of items per list.")] = None,
    fields: Annotated[str, Option("--fields", metavar="A,B", help="Attributes to add as columns.")] = "",
    config: options.Config = None,
    set_: options.Set = None,
) -> None:
    """Write a list for every visitor or item, also while the system runs."""
    from nextclick import terminal
    from nextclick.export.formats import get_frame_writer
    from nextclick.export.lists import ListExporter
    from nextclick.offline.outputs import open_staged_outputs
    from nextclick.serving.request import RecommendationRequest

    if (state is None) == (kafka is None):
        raise UserError("Give either --state DIR or --kafka HOST:PORT.")
    write_frames, unit, row_count = get_frame_writer(out), "items" if items else "visitors", 0
    with ExitStack() as stack:
        file = stack.enter_context(open_staged_outputs({"--out": out}, [config]))["--out"]
        worker, count, contexts = _open_system(stack, state, kafka, config, set_)
        request = RecommendationRequest(k=k, placement=placement)
        exporter = ListExporter(worker, request, items, [name for name in fields.split(",") if name])
        terminal.print_warnings(worker.engine.get_warnings())
        if items:
            item_ids = exporter.list_source_items()
            count, contexts = len(item_ids), ((item_id, Context(items=(item_id,))) for item_id in item_ids)
        advance_progress = stack.enter_context(terminal.track_click_progress("Exporting", count, unit))

        def iter_frames() -> Iterator[pl.DataFrame]:
            nonlocal row_count
            for frame, list_count in exporter.iter_frames(contexts):
                yield frame
                row_count += len(frame)
                advance_progress(list_count)

        write_frames(iter_frames(), exporter.schema, file)
    terminal.print_status(
        f"Wrote {row_count:,} rows for {count:,} {unit} from {worker.version.label} to {out}."
    )


def _open_system(
    stack: ExitStack, state: Path | None, kafka: str | None, config: Path | None, overrides: list[str] | None
) -> tuple[Worker, int, Iterable[tuple[str, Context]]]:
    """Return a read-only worker, the number of visitors, and their (id, context) pairs."""
    if state is None:
        from nextclick.runtimes.kafka.snapshot import open_system_snapshot

        snapshot = stack.enter_context(open_system_snapshot(config, kafka=kafka, set=overrides))
        return snapshot.worker, snapshot.visitor_count, snapshot.iter_contexts()

    from nextclick.state.directory import StateDirectory

    with StateDirectory(state) as directory:
        directory.require_settings()
        worker = directory.load_worker(directory.resolve_settings(config, set=overrides))
    visitor_ids = [record.id for record in worker.sessionizer.export_visitors()]
    return (
        worker,
        len(visitor_ids),
        zip(visitor_ids, map(worker.sessionizer.get_context, visitor_ids), strict=True),
    )
