"""`nextclick backup`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from nextclick.cli import options


def run_command(
    state: options.RequiredState,
    out: Annotated[Path, Option("--out", metavar="DIR", help="A new or empty directory for the copy.")],
    salvage: Annotated[
        bool, Option("--salvage", help="Copy what is left of a directory that is refused as inconsistent.")
    ] = False,
) -> None:
    """Copy a state directory consistently, also beside a running server. The copy is a state directory."""
    from nextclick.state.backup import create_backup

    checkpoint = create_backup(state, out, salvage)
    print(f"Copied checkpoint {checkpoint.number} of {state}, and the writes since, to {out}.")
    if salvage:
        print(
            "What the original had lost is missing from the copy. Send the catalogue and any erasures again."
        )
