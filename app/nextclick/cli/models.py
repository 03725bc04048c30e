"""`nextclick models`"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from typer import Argument

from nextclick.cli import options
from nextclick.settings import Settings, load_settings
from nextclick.versions.store import VersionStore
from nextclick_streams.errors import UserError

Action = Literal["list", "pin", "rollback", "unpin"]


def run_command(
    action: Annotated[
        Action,
        Argument(help="`rollback` pins the version before the one that serves; `unpin` follows the newest."),
    ] = "list",
    version: Annotated[
        str | None, Argument(help="For `pin`: a label such as hybrid@42, or its number.")
    ] = None,
    state: options.State = None,
    kafka: options.Kafka = None,
    as_json: options.Json = False,
    config: options.Config = None,
    set_: options.Set = None,
) -> None:
    """List, pin and roll back the model versions of a state folder, or of a system on Kafka."""
    if (action == "pin") != (version is not None):
        raise UserError("Only `pin` takes a version, and it needs one: nextclick models pin hybrid@42")
    if state and kafka:
        raise UserError("Give --state for `nextclick serve`, or --kafka for `nextclick run`, but not both.")
    with (
        _open_directory_versions(state)
        if state
        else _open_kafka_versions(load_settings(config, kafka=kafka, set=set_)) as versions
    ):
        if version is not None:
            versions.pin_version(version)
        elif action == "rollback":
            versions.roll_back_version()
        elif action == "unpin":
            versions.clear_pin()
    _print_versions(versions, as_json)


@contextmanager
def _open_directory_versions(state: Path) -> Iterator[VersionStore]:
    from nextclick.state.directory import StateDirectory

    state_directory = StateDirectory(state)
    state_directory.versions.read_manifest(state_directory.require_settings().model.name)
    yield state_directory.versions


def _open_kafka_versions(settings: Settings) -> AbstractContextManager[VersionStore]:
    from nextclick.runtimes.kafka.cluster.versions import open_version_store

    return open_version_store(settings)


def _print_versions(versions: VersionStore, as_json: bool) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("Version", "Status", "Made (UTC)", "Sessions", "MRR@20", "Its rival's", "MB", box=None)
    serving = versions.get_serving_version()
    for number, metadata in sorted(versions.metadata_by_number.items(), reverse=True):
        status = "kept" if metadata.blob else "not promoted"
        if metadata is serving:
            status = "pinned" if number == versions.pinned else "serving"
        size = metadata.blob["size"] if metadata.blob else 0
        if as_json:
            row = msgspec.structs.asdict(metadata) | {"status": status, "bytes": size}
            del row["blob"]
            print(msgspec.json.encode(row).decode())
        else:
            created_at = f"{datetime.fromtimestamp(metadata.created_ms / 1000, UTC):%Y-%m-%d %H:%M:%S}"
            scores = (
                "" if score is None else f"{score:.1%}" for score in (metadata.score, metadata.rival_score)
            )
            table.add_row(
                metadata.label, status, created_at, f"{metadata.sessions:,}", *scores, f"{size / 1e6:.1f}"
            )
    if not as_json:
        Console().print(table if versions.metadata_by_number else "No version has been published yet.")
