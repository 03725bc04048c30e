"""`nextclick validate`: reports how files or topics are parsed, without writing anything."""

from datetime import UTC, datetime
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from nextclick.cli import options
from nextclick.settings import Settings, load_settings
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry

if TYPE_CHECKING:
    from nextclick.offline.validation.dry_run import InputValidationReport
    from nextclick_streams.readers import ReadReport


def run_command(
    clicks: Annotated[
        list[Path] | None, Argument(metavar="CLICKS", help="Files or folders of clicks, or a catalogue.")
    ] = None,
    items: options.Items = None,
    kafka: options.Kafka = None,
    topic: Annotated[str | None, Option(help="With --kafka: the topic of clicks.")] = None,
    limit: Annotated[
        int, Option(min=1, max=10**7, help="With --kafka: messages to read per topic.")
    ] = 100_000,
    json: options.Json = False,
    format_: options.Format = None,
    config: options.Config = None,
    set_: options.Set = None,
) -> None:
    """Show how clicks and a catalogue are understood: columns, times, sessions, coverage and rejects."""
    settings = load_settings(config, format=format_, kafka=kafka, set=set_)
    if clicks and (kafka or topic):
        raise UserError("Give either files of clicks or --kafka, not both.")
    if settings.kafka.bootstrap and (kafka or topic or not (clicks or items)):
        validation_report = _validate_topics(settings, topic, items, limit)
    elif (clicks or items) and not topic:
        validation_report = _validate_files(settings, clicks or [], items)
    else:
        raise UserError("Name what to check: a file of clicks, --items FILE, or --kafka HOST:PORT.")
    if json:
        print(dumps(msgspec.to_builtins(validation_report)))
    else:
        _print_validation_report(validation_report)


def _validate_files(settings: Settings, clicks: list[Path], items: Path | None) -> InputValidationReport:
    from nextclick.offline.validation.dry_run import InputValidationReport, analyze_input
    from nextclick_simulator.datasets import read_clicks
    from nextclick_streams.readers import detect_content_type, read_catalog, read_category_tree

    content = detect_content_type(clicks[0], settings.input) if len(clicks) == 1 and not items else "clicks"
    if content == "category tree":
        roots, report = read_category_tree(clicks[0], settings.input)
        note = (
            f"This is a tree of {len(roots):,} categories with {len(set(roots.values())):,} roots. "
            "Name it in input.category_tree to give each item a top_category."
        )
        return InputValidationReport(catalog=report, notes=[note])
    if content != "clicks":
        clicks, items = [], clicks[0]
    catalog = read_catalog(items, settings.input) if items else None
    source = read_clicks(clicks, settings.input) if clicks else None
    validation_report = analyze_input(
        source.iter_chunks() if source else [], catalog.entries if catalog else [], settings
    )
    validation_report.clicks, validation_report.catalog = (
        source.report if source else None,
        catalog.report if catalog else None,
    )
    if content != "clicks":
        validation_report.notes.append(
            "This file has no clicks, and was read as a catalogue. It goes after --items."
        )
    return validation_report


def _validate_topics(
    settings: Settings, topic: str | None, items: Path | None, limit: int
) -> InputValidationReport:
    from nextclick.offline.validation.dry_run import (
        analyze_input,
        parse_catalog_messages,
        parse_click_messages,
    )
    from nextclick_streams.kafka.cluster import Cluster
    from nextclick_streams.kafka.peek import peek_messages
    from nextclick_streams.kafka.topic_names import TopicNames
    from nextclick_streams.readers import read_catalog

    topics = TopicNames.from_settings(settings.kafka)
    topic = topic or topics.clicks
    clicks, report = parse_click_messages(peek_messages(settings.kafka, topic, limit), settings)
    report.require_accepted_rows(topic, "clicks")
    entries, catalog_report = list[CatalogEntry](), None
    if items:
        entries, catalog_report, _ = read_catalog(items, settings.input)
    elif settings.kafka.catalog_topic or Cluster(settings.kafka).list_partitions(topics.catalog):
        entries, catalog_report = parse_catalog_messages(
            peek_messages(settings.kafka, topics.catalog, limit), settings
        )
    # Partitions are read sequentially here, so sort by time. The live system keeps a watermark per partition.
    validation_report = analyze_input([sorted(clicks, key=lambda click: click.timestamp)], entries, settings)
    validation_report.clicks, validation_report.catalog = report, catalog_report
    if limit in (report.rows, catalog_report and catalog_report.rows):
        validation_report.notes.append(
            f"Only the oldest {limit:,} messages of a topic were read. See --limit."
        )
    return validation_report


def _print_validation_report(validation_report: InputValidationReport) -> None:
    from nextclick.terminal import TextTable, print_line, print_table

    if validation_report.clicks:
        _print_read_report("Clicks", validation_report.clicks)
    if traffic := validation_report.traffic:
        first, last = (
            f"{datetime.fromtimestamp(ms // 1000, UTC):%Y-%m-%d %H:%M:%S}"
            for ms in (traffic.first, traffic.last)
        )
        types = ", ".join(f"{count:,} {kind}" for kind, count in traffic.types.items())
        _print_field(
            "clicks",
            f"{traffic.clicks:,} ({types}) on {traffic.items:,} items; {traffic.duplicates:,} duplicates",
        )
        if traffic.revenue:
            totals = ", ".join(
                f"{amount:,.2f} {currency}".strip() for currency, amount in traffic.revenue.items()
            )
            _print_field("revenue", f"{totals}; net of {traffic.refunds:,} refunds")
        _print_field("from", f"{first} to {last} UTC")
        _print_field(
            "sessions",
            f"{traffic.sessions:,}; mean length {traffic.clicks / traffic.sessions:.1f}, "
            f"longest {traffic.longest_session:,}; {traffic.single_click_sessions:,} of one click",
        )
    if validation_report.catalog:
        if validation_report.clicks:
            print_line()
        _print_read_report("Catalogue", validation_report.catalog)
    if validation_report.catalog_items:
        _print_field(
            "items",
            f"{validation_report.catalog_items:,}; {validation_report.unavailable_items:,} unavailable",
        )
    if validation_report.coverage is not None:
        _print_field(
            "coverage", f"{validation_report.coverage:.1%} of clicks are on an item of the catalogue"
        )
    if validation_report.attributes:
        rows = [
            [
                attribute.name,
                ", ".join(value[:24] for value in attribute.examples),
                f"{attribute.values:,}",
                f"{attribute.items:,}",
                "-" if attribute.coverage is None else f"{attribute.coverage:.1%}",
            ]
            for attribute in validation_report.attributes
        ]
        print_table(
            TextTable(
                "Mined attributes",
                ["Name", "Commonest", "Values", "Items", "Clicks"],
                rows,
                label_column_count=2,
            )
        )
    reports = [report for report in (validation_report.clicks, validation_report.catalog) if report]
    if notes := [note for report in reports for note in report.notes] + validation_report.notes:
        print_line()
        print_line("Notes", "bold")
        for note in notes:
            print_line(f"  {note}")


def _print_read_report(title: str, report: ReadReport) -> None:
    from nextclick.terminal import print_line

    print_line(f"{title}: {'; '.join(report.formats)}", "bold")
    for field, source in report.fields.items():
        _print_field(field, f"<- {source}")
    if report.unused_columns:
        _print_field("not used", ", ".join(report.unused_columns))
    if report.time_spelling:
        _print_field("time", report.time_spelling)
    _print_field(
        "rows", f"{report.rows:,}; {report.skipped:,} skipped by a filter, {report.rejected:,} rejected"
    )
    for cause, rejects in report.rejects.items():
        _print_field("rejected", f"{rejects.count:,}: {cause}")
        for example in rejects.examples:
            _print_field("", f"  {example.place}: {example.reason}")


def _print_field(label: str, text: str) -> None:
    from nextclick.terminal import print_line

    print_line(f"  {label:<18} {text}")
