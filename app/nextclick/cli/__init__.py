"""The `nextclick` command. Each subcommand is the `run_command` function of the module with its name."""

import atexit
import gc
import io
import logging
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

import nextclick
from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.settings import DeviceError
from nextclick_streams.errors import Interrupted, UserError

COMMANDS = (
    "demo",
    "validate",
    "replay",
    "serve",
    "run",
    "feed",
    "patterns",
    "drift",
    "evaluate",
    "tune",
    "prepare",
    "results",
    "export",
    "models",
    "forget",
    "backup",
)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"nextclick {nextclick.__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """A streaming session recommender that learns while it serves. Start with `nextclick demo`."""


def build_cli() -> typer.Typer:
    cli = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in COMMANDS:
        cli.command(name)(import_module(f"nextclick.cli.{name}").run_command)
    return cli


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Exit with status 0, with 2 on a user or OS error, or with 130 if it was interrupted."""
    # numpy's matrices are small here, and its idle threads would spin on cores that training needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Input values may contain characters that the terminal's encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports create many long-lived objects, and collecting them slows a short command.
    gc.set_threshold(50_000)
    # Skipping the final garbage collection saves time, but triton, which training imports, would report leaks.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("nextclick").setLevel(logging.INFO)
    try:
        build_cli()(arguments, prog_name="nextclick")
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        sys.exit(130)
    except (UserError, PluginError, DeviceError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        print(f"error: {location}{error.strerror or error}", file=sys.stderr)
        sys.exit(2)
