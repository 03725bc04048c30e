"""`nextclick patterns`"""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from typer import Option

from nextclick.cli import options
from nextclick.settings import suggest_name
from nextclick_streams.errors import UserError

if TYPE_CHECKING:
    from nextclick_miner.miner import Miner

_DEFAULT_LIMIT = 25
_YES_NO = {True: "yes", False: "no"}
_MINING_REQUIREMENTS = (
    "Mining needs a catalogue with attributes (--items), and closed sessions from people, not robots"
)
_LEGEND = "a ↔ b: a step between two values. a ↻: two clicks in a row on one value."
_LIFT_LEGEND = " Lift: how many times commoner it is than its steps alone would make it."


def run_command(
    state: options.RequiredState,
    attribute: Annotated[
        str | None, Option(metavar="NAME", help="The attribute, such as category. Default: each one.")
    ] = None,
    all_: Annotated[bool, Option("--all", help="All frequent patterns, near-copies too.")] = False,
    sort: Annotated[
        Literal["lift", "support"] | None,
        Option(help="By lift, or the compact patterns by support. Default: lift; support with --json."),
    ] = None,
    limit: Annotated[
        int | None,
        Option(
            min=1, help=f"At most this many for each attribute. Default: {_DEFAULT_LIMIT}; all with --json."
        ),
    ] = None,
    json: options.Json = False,
    min_support: options.MinSupport = None,
    config: options.Config = None,
) -> None:
    """List the most telling shopping patterns in a state folder's window."""
    from nextclick.state.directory import StateDirectory
    from nextclick.terminal import print_status
    from nextclick_miner.miner import Miner

    by_lift = sort == "lift" if sort else not json
    with StateDirectory(state) as state_directory:
        stored_settings = state_directory.require_settings()
        settings = state_directory.resolve_settings(config, min_support=min_support)
        miner = Miner(
            stored_settings.window_ms,
            settings.min_support,
            state_directory.open_read_only(),
            settings.patterns,
        )
        names = miner.attributes if attribute is None else [_validate_attribute(attribute, miner.attributes)]
        if not names:
            print_status(f"{state} has no patterns. {_MINING_REQUIREMENTS}.")
        for name in names:
            total, rows = _list_patterns(miner, name, by_lift, all_)
            if not json:
                _print_patterns(
                    miner, name, total, list(islice(rows, limit or _DEFAULT_LIMIT)), by_lift, all_
                )
                continue
            for row in islice(rows, limit):
                print(msgspec.json.encode(row if attribute else {"attribute": name} | row).decode())


def _list_patterns(
    miner: Miner, name: str, by_lift: bool, all_: bool
) -> tuple[int, Iterator[dict[str, Any]]]:
    """Return the number of patterns before filtering, and an iterator over the output rows of attribute `name`."""
    from nextclick_miner.graphlets.lift import filter_near_duplicates

    table = miner.get_frequent_patterns(name) if all_ or by_lift else miner.get_compact_patterns(name)
    lifts = miner.compute_lifts(name, table) if by_lift else None
    order = range(len(table.masks)) if lifts is None else (-lifts).argsort(kind="stable").tolist()
    rows = (
        {
            "edges": table.get_edges(row),
            "support": int(table.supports[row]),
            "compact": bool(table.compact[row]),
        }
        | ({} if lifts is None else {"lift": round(float(lifts[row]), 2)})
        for row in (filter_near_duplicates(table, order) if by_lift and not all_ else order)
    )
    return len(table.masks), rows


def _print_patterns(
    miner: Miner, name: str, total: int, rows: list[dict[str, Any]], by_lift: bool, all_: bool
) -> None:
    from nextclick.terminal import TextTable, print_table
    from nextclick_miner.graphlets.shapes import format_pattern

    title = f"{total:,} {'frequent' if all_ or by_lift else 'compact'} {name} patterns in {miner.sessions:,} sessions"
    cells = [
        [
            format_pattern(row["edges"]),
            f"{row['support']:,}",
            f"{row['lift']:,.1f}" if by_lift else _YES_NO[row["compact"]],
        ]
        for row in rows
    ]
    legend = _LEGEND + _LIFT_LEGEND * by_lift
    if len(rows) < total:
        legend += " --limit shows more" + (", and --all the near-copies." if by_lift and not all_ else ".")
    if (required_support := miner.get_effective_support(name)) > miner.min_support:
        legend += f" To keep within the limits under [patterns], each needs {required_support:,} sessions."
    print_table(TextTable(title, ["Pattern", "Sessions", "Lift" if by_lift else "Compact"], cells, legend))


def _validate_attribute(attribute: str, mined_attributes: list[str]) -> str:
    if attribute in mined_attributes:
        return attribute
    hint = (
        suggest_name(attribute, mined_attributes)
        if mined_attributes
        else f"nothing was. {_MINING_REQUIREMENTS}"
    )
    raise UserError(f"--attribute: {attribute!r} was not mined; {hint}")
