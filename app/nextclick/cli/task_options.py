"""Options of the evaluation commands, and parsing of a repeated `--model`."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nextclick.settings import Settings, load_settings
from nextclick_online_model import settings as model_settings
from nextclick_simulator import task
from nextclick_streams.errors import UserError

Clicks = Annotated[list[Path], Argument(help="Files of clicks. Most protocols need a `split` column.")]
Protocol = Annotated[task.Protocol, Option("--protocol", help="What is learned, and what is asked.")]
Goal = Annotated[
    model_settings.Goal | None,
    Option("--goal", help="Query with this goal, and count only such targets. Default: the protocol's."),
]
Seeds = Annotated[
    int, Option("--seeds", metavar="N", help="Train each model N times. Significance needs 2 or more.")
]
NewItems = Annotated[
    str, Option("--new-items", metavar="REGEX", help="The ids that the new-items protocol holds out.")
]
Csv = Annotated[
    Path | None, Option("--csv", metavar="FILE.csv", help="Write a row per model and slice here.")
]
Latex = Annotated[Path | None, Option("--latex", metavar="FILE.tex", help="Write the accuracy table here.")]


def load_settings_by_name(
    models: list[str] | None, config: Path | None, overrides: dict[str, Any], assignments: list[str]
) -> dict[str, Settings]:
    if not models:
        settings = load_settings(config, set=assignments, **overrides)
        return {settings.model.name: settings}
    by_name = {}
    for text in (
        part for argument in models for part in ([argument] if "=" in argument else argument.split(","))
    ):
        try:
            name, *model_assignments = _split_model_argument(text)
        except ValueError:
            raise UserError(
                f'--model {text!r} cannot be read. Write it like "fapat model.patterns=false".'
            ) from None
        by_name[text.strip()] = load_settings(
            config, set=[*assignments, f"model.name={name}", *model_assignments], **overrides
        )
    return by_name


def _split_model_argument(text: str) -> list[str]:
    """Split `text` as a shell does, but keep a TOML array or table after `=` verbatim. Raise `ValueError`."""
    words, word, depth = [], "", 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|\\?.""", text + " ", re.DOTALL):
        if token.isspace() and not depth:
            words += (
                [word] if re.match(r"""[^=]+=[\[{]""", word) and word[0] not in "\"'" else shlex.split(word)
            )
            word = ""
        else:
            depth += token in ("[", "{") and (depth > 0 or word.endswith("="))
            depth -= token in ("]", "}") and depth > 0
            word += token
    if depth:
        raise ValueError("unclosed bracket")
    return words
