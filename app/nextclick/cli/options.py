"""Options shared by several commands.

Each defaults to None (not given), so that it does not override a config file or a state directory's setting.
Pass them by name to `load_settings` or `open_runtime`.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from nextclick.settings import rules
from nextclick_online_model import settings

_PANEL = "Settings"

Items = Annotated[
    Path | None, Option("--items", metavar="FILE", help="The whole catalogue: item_id and attributes.")
]
Force = Annotated[
    bool,
    Option(
        "--force",
        help="Take --items even if it lacks most of the items on sale, and a shorter retention or window "
        "even if it erases stored data.",
    ),
]
Out = Annotated[
    Path | None, Option("--out", metavar="FILE.jsonl", help="Write one recommendation per click here.")
]
Report = Annotated[
    Path | None, Option("--report", metavar="FILE.json", help="Write the metrics and run manifest here.")
]
Json = Annotated[bool, Option("--json", help="Print JSON lines and nothing else.")]

_STATE = Option("--state", metavar="DIR", help="The directory that keeps what was learned, and its settings.")
State = Annotated[Path | None, _STATE]
RequiredState = Annotated[Path, _STATE]

Config = Annotated[
    Path | None, Option("--config", metavar="FILE.toml", help="Settings file.", rich_help_panel=_PANEL)
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting, as section.key=value.", rich_help_panel=_PANEL),
]
Format = Annotated[
    str | None,
    Option("--format", metavar="NAME", help="A dataset format or tracker preset.", rich_help_panel=_PANEL),
]
Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="NAME",
        help="A built-in model, or your own as module:Class. Default: hybrid.",
        rich_help_panel=_PANEL,
    ),
]
Device = Annotated[
    settings.Device | None,
    Option("--device", help="Where the neural model runs. Default: auto.", rich_help_panel=_PANEL),
]
Exclude = Annotated[
    rules.Exclude | None,
    Option("--exclude", help="The session's items to leave out. Default: current.", rich_help_panel=_PANEL),
]
Window = Annotated[
    str | None,
    Option(
        "--window", metavar="28d|all", help="How long a session counts for patterns.", rich_help_panel=_PANEL
    ),
]
MinSupport = Annotated[
    int | None,
    Option(
        "--min-support", help="Sessions that make a pattern frequent. Default: 2.", rich_help_panel=_PANEL
    ),
]
Seed = Annotated[int | None, Option("--seed", help="Random seed. Default: 0.", rich_help_panel=_PANEL)]
Kafka = Annotated[str | None, Option("--kafka", metavar="HOST:PORT", help="The Kafka bootstrap servers.")]
Host = Annotated[
    str | None,
    Option("--host", help="Address to listen on. Default: 127.0.0.1. Any other needs NEXTCLICK_TOKEN."),
]
Port = Annotated[int | None, Option("--port", help="Port to listen on. Default: 8000.")]
