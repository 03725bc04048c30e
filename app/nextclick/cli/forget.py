"""`nextclick forget`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from nextclick.cli import options
from nextclick.settings import load_settings
from nextclick_streams.errors import UserError


def run_command(
    visitors: Annotated[
        list[str],
        Argument(metavar="VISITOR...", help="A visitor_id, or the session_id of clicks that had none."),
    ],
    state: options.State = None,
    kafka: options.Kafka = None,
    config: options.Config = None,
    set_: options.Set = None,
) -> None:
    """Erase a visitor's id from a state directory, or from a live system on Kafka."""
    settings = load_settings(config, kafka=kafka, set=set_)
    bootstrap = settings.kafka.bootstrap
    if state is None and bootstrap is None:
        raise UserError("Say where to forget: --state DIR, or --kafka HOST:PORT.")
    if not all(visitors):
        raise UserError("A visitor's id is empty; check the variable that it came from.")
    if state is not None:
        _delete_visitors_from_directory(state, visitors)
    if bootstrap is not None:
        from nextclick.runtimes.kafka.cluster import producer

        for visitor in visitors:
            producer.request_visitor_deletion(settings, bootstrap, visitor)
            print(f"Asked the system on {bootstrap} to forget {visitor!r}.")


def _delete_visitors_from_directory(state: Path, visitors: list[str]) -> None:
    from nextclick.state.deletion import delete_from_directory
    from nextclick.state.directory import StateDirectoryLockedError

    try:
        session_counts = delete_from_directory(state, visitors)
    except StateDirectoryLockedError:
        raise UserError(
            f"{state} is in use. Ask the process that has it: DELETE /visitors/ID for `nextclick serve`, "
            "or --kafka without --state for `nextclick run`."
        ) from None
    for visitor, session_count in zip(visitors, session_counts, strict=True):
        print(
            f"Forgot {visitor!r}; sessions: {session_count}."
            if session_count
            else f"{state} held nothing about {visitor!r}."
        )
