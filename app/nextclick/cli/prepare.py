"""`nextclick prepare`: converts a raw dataset to a benchmark."""

import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nextclick.cli import options
from nextclick.settings import load_settings, parse_duration_ms
from nextclick_simulator.task import ShiftKind
from nextclick_streams.errors import UserError


def run_command(
    clicks: Annotated[list[Path], Argument(metavar="CLICKS", help="Files or folders of clicks.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write clicks.parquet and items.parquet.")],
    items: options.Items = None,
    min_item_clicks: Annotated[int, Option(min=1, max=10**9, help="Drop rarer items.")] = 5,
    min_session_clicks: Annotated[int, Option(min=1, max=10**9, help="Drop shorter sessions.")] = 2,
    max_session_clicks: Annotated[int | None, Option(min=2, max=10**9, help="Drop longer sessions.")] = None,
    test: Annotated[
        str | None,
        Option(metavar="7d", help="Test on the sessions that end this close to the end. Default: 7d."),
    ] = None,
    whole_days: Annotated[
        bool, Option("--whole-days", help="Split by date, ignoring the time of day.")
    ] = False,
    fraction: Annotated[
        str | None, Option(metavar="1/64", help="Keep only this latest part of the training targets.")
    ] = None,
    period: Annotated[
        str | None, Option(metavar="7d", help="Label periods of this length instead of splitting.")
    ] = None,
    first_clicks: Annotated[
        int | None, Option(min=1, max=10**12, metavar="N", help="Use only the first N clicks.")
    ] = None,
    shift: Annotated[
        ShiftKind | None,
        Option(help="Plant a drift by permuting item ids. The sessions after it are `test`."),
    ] = None,
    shift_at: Annotated[
        str | None, Option(metavar="2/3", help="The fraction of the clicks before --shift. Default: 2/3.")
    ] = None,
    seed: options.Seed = None,
    format_: options.Format = None,
    config: options.Config = None,
    set_: options.Set = None,
) -> None:
    """Apply the papers' preprocessing to raw clicks, and write a benchmark for `evaluate`."""
    import polars as pl

    from nextclick.offline.outputs import open_staged_outputs
    from nextclick.offline.preparation import build_item_frame, build_session_frame
    from nextclick.terminal import TextTable, print_line, print_table
    from nextclick_simulator.datasets import read_inputs
    from nextclick_simulator.preprocess import PreprocessingOptions, preprocess_clicks
    from nextclick_streams.readers.files import find_files

    if period and (test or fraction):
        raise UserError("--period labels periods instead of splitting. Leave out --test and --fraction.")
    if shift and (period or test or fraction):
        raise UserError("--shift splits the clicks at --shift-at. Leave out --period, --test and --fraction.")
    if shift_at and not shift:
        raise UserError("--shift-at needs --shift. Add it, for example as --shift abrupt.")
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Name a folder.")
    settings = load_settings(config, format=format_, seed=seed, set=set_)
    recipe = PreprocessingOptions(
        min_item_clicks,
        min_session_clicks,
        max_session_clicks,
        parse_duration_ms("--test", test or "7d"),
        whole_days,
        _parse_fraction("--fraction", fraction or "1"),
        parse_duration_ms("--period", period) if period else None,
        shift,
        _parse_fraction("--shift-at", shift_at or "2/3"),
        settings.seed,
    )
    source, entries = read_inputs(clicks, items, settings.input)
    for line in source.report.get_warnings():
        print_line(line, stderr=True)

    def format_count_row(step: str, frame: pl.DataFrame) -> list[str]:
        counts = len(frame), frame["session_id"].n_unique(), frame["item_id"].n_unique()
        return [step, *(f"{count:,}" for count in (*counts, counts[0] - counts[1]))]

    frame = unshifted = build_session_frame(source, entries, settings).slice(0, first_clicks)
    rows = [format_count_row("all", frame)]
    for step, remaining in preprocess_clicks(frame, recipe):
        rows.append(format_count_row(step, frame := remaining))
    if not period:
        rows += [format_count_row(f"  {split}", frame.filter(split=split)) for split in ("train", "test")]
    # A shift moves clicks to other items, but each item keeps its attributes.
    catalog = build_item_frame(unshifted if shift else frame, entries, settings)

    clicks_path, items_path = out / "clicks.parquet", None if catalog is None else out / "items.parquet"
    with open_staged_outputs(
        {"The clicks": clicks_path, "The catalogue": items_path},
        find_files([*clicks, *([items] if items else [])]),
    ) as files:
        times = pl.col("timestamp").cast(pl.Datetime("ms", "UTC"))
        frame.drop("attributes").with_columns(times).write_parquet(files["The clicks"])
        if catalog is not None:
            catalog.select("item_id", pl.exclude("item_id")).write_parquet(files["The catalogue"])
    print_table(TextTable("Kept", ["Step", "Clicks", "Sessions", "Items", "Targets"], rows))
    with_items = f" --items {items_path}" if items_path else ""
    print_line()
    if shift:
        print_line(f"Next: nextclick replay {clicks_path}{with_items} --exclude none")
    else:
        protocol = "periods" if period else "split"
        print_line(f"Next: nextclick evaluate {clicks_path}{with_items} --protocol {protocol}")


def _parse_fraction(option: str, text: str) -> Fraction:
    if re.fullmatch(r"[0-9]{1,9}(/[1-9][0-9]{0,8}|\.[0-9]{1,9})?", text) and 0 < Fraction(text) <= 1:
        return Fraction(text)
    raise UserError(f"{option} is {text!r}. Give a fraction above 0 and up to 1, such as 1/64 or 0.25.")
