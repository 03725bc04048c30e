"""`nextclick results`"""

from typing import Annotated

import msgspec
from typer import Option

from nextclick.cli import options


def run_command(
    state: options.RequiredState,
    earlier: Annotated[
        int,
        Option("--earlier", metavar="N", min=0, help="Show an ended experiment: 1 is the one before this."),
    ] = 0,
    json: options.Json = False,
) -> None:
    """Show click-through, conversion and revenue, by variant and placement."""
    from nextclick import terminal
    from nextclick.experiments.tables import build_tables
    from nextclick.state.directory import StateDirectory
    from nextclick_streams.errors import UserError

    with StateDirectory(state) as state_directory:
        report = state_directory.load_results().build_report()
    if earlier > len(report["earlier"]):
        raise UserError(
            f"--earlier is {earlier}, but {state} holds {len(report['earlier'])} ended experiments."
        )
    if earlier:
        report = report["earlier"][-earlier]
    if json:
        for line in report["variants"]:
            print(msgspec.json.encode(line).decode())
    else:
        for table in build_tables(report):
            terminal.print_table(table)
    terminal.print_warnings(report["warnings"])
