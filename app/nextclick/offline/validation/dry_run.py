"""Runs an input through the sessionizer and the catalogue, and reports statistics and warnings."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from nextclick.catalog.catalog import Catalog
from nextclick.learning.bots import is_bot
from nextclick.settings import Settings
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.readers import ReadReport
from nextclick_streams.readers.clicks import describe_time_format
from nextclick_streams.readers.report import format_id_mismatch
from nextclick_streams.sessions.sessionizer import Sessionizer

Messages = Iterable[tuple[str, bytes | None]]
_MIN_COVERAGE = 0.5
_MAX_SINGLE_CLICK_FRACTION = 0.9
_MIN_VIEWED_PURCHASES = 0.2
_SESSION_LENGTH_WARNING_THRESHOLD = 10_000


class TrafficSummary(Struct):
    clicks: int
    types: dict[str, int]
    duplicates: int
    late: int
    items: int
    sessions: int
    single_click_sessions: int
    longest_session: int
    first: int
    last: int
    # The number of clicks whose visitor id `0` was treated as missing.
    shared_visitor: int
    misdated: int
    robot_sessions: int
    # Net of refunds, by currency. The key is empty for amounts that have none.
    revenue: dict[str, float]
    repeated_order_lines: int
    cart_removals: int
    refunds: int
    # The fraction of purchases whose item was also viewed. None without views or without purchases.
    viewed_purchases: float | None


class AttributeSummary(Struct):
    name: str
    items: int
    values: int
    examples: list[str]
    # The fraction of clicks whose item has a value for this attribute.
    coverage: float | None


class InputValidationReport(Struct):
    clicks: ReadReport | None = None
    catalog: ReadReport | None = None
    traffic: TrafficSummary | None = None
    catalog_items: int = 0
    unavailable_items: int = 0
    # The fraction of clicks whose item has a catalogue entry.
    coverage: float | None = None
    attributes: list[AttributeSummary] = []
    notes: list[str] = []


def analyze_input(
    chunks: Iterable[list[Click]], entries: list[CatalogEntry], settings: Settings
) -> InputValidationReport:
    catalog = Catalog(settings.catalog)
    catalog.upsert_entries(entries)
    catalog_ids = set(catalog.get_item_ids())
    traffic, clicks_by_item = _summarize_traffic(chunks, catalog, settings)

    def compute_click_fraction(items: Iterable[str]) -> float | None:
        return sum(clicks_by_item[item] for item in items) / traffic.clicks if traffic else None

    report = InputValidationReport(traffic=traffic, catalog_items=len(catalog_ids), notes=catalog.notes)
    report.unavailable_items = len(catalog.unavailable & catalog_ids)
    report.coverage = compute_click_fraction(catalog_ids) if entries else None
    item_ids = list(catalog_ids | clicks_by_item.keys())
    for name in catalog.attributes:
        column = {
            item: labels
            for item, labels in zip(item_ids, catalog.get_mined_labels(item_ids, name), strict=True)
            if labels is not None
        }
        counts = Counter(
            label
            for labels in column.values()
            for label in ((labels,) if isinstance(labels, str) else labels)
        )
        top_values = sorted(counts, key=lambda value: (-counts[value], value))[:3]
        report.attributes.append(
            AttributeSummary(name, len(column), len(counts), top_values, compute_click_fraction(column))
        )
    if traffic:
        report.notes += _build_warnings(report, traffic, clicks_by_item, catalog_ids)
    return report


def parse_click_messages(messages: Messages, settings: Settings) -> tuple[list[Click], ReadReport]:
    mapper, report, clicks = EventMapper(settings.input), ReadReport(), list[Click]()
    report.formats = ["Kafka messages" + (f", as {mapper.settings.format}" if mapper.settings.format else "")]
    for location, value in messages:
        report.rows += 1
        line_errors: list[Rejected] = []
        try:
            parsed = mapper.map_clicks(value, int(time.time() * 1000), line_errors)
        except Rejected as error:
            report.add_reject(location, error)
            continue
        for line_error in line_errors:
            report.add_reject(location, line_error)
        if parsed and not clicks:
            report.fields = mapper.unwrap_click_event(value)[1].describe_fields()
            report.time_spelling = describe_time_format(mapper, value)
        report.skipped += not parsed
        clicks += parsed
    report.accepted = len(clicks)
    report.record_shared_visitors(mapper.converter.shared_visitor_ids)
    return clicks, report


def parse_catalog_messages(messages: Messages, settings: Settings) -> tuple[list[CatalogEntry], ReadReport]:
    mapper, report, entries = EventMapper(settings.input), ReadReport(formats=["Kafka messages"]), []
    for location, value in messages:
        report.rows += 1
        try:
            parsed = [] if value is None else mapper.map_entries(value)
        except Rejected as error:
            report.add_reject(location, error)
            continue
        if value is None:
            report.add_note("This dry run skips tombstones, so some of these items may be deleted.")
        report.skipped += not parsed
        entries += parsed
    report.accepted = len(entries)
    return entries, report


def _summarize_traffic(
    chunks: Iterable[list[Click]], catalog: Catalog, settings: Settings
) -> tuple[TrafficSummary | None, Counter[str]]:
    sessionizer = Sessionizer(settings.gap_ms, settings.retention_ms)
    items, types, positions, times = Counter[str](), Counter[str](), Counter[int](), []
    purchases, viewed_ids, revenue = Counter[str](), set[str](), defaultdict[str, float](float)
    bot_count = 0
    for chunk in filter(None, chunks):
        batch = sessionizer.add_events(catalog.resolve_clicks(chunk))
        prefixes = batch.prefixes
        catalog.update_from_clicks([prefix.click for prefix in prefixes])
        bot_count += sum(map(is_bot, batch.closed))
        for click in (prefix.click for prefix in prefixes):
            if click.type == "view":
                viewed_ids.add(click.item_id)
            elif click.type == "purchase":
                purchases[click.item_id] += 1
                if click.revenue is not None:
                    revenue[click.currency or ""] += click.revenue
        for refund in batch.refunds:
            revenue[refund.currency or ""] -= refund.amount
        items.update(prefix.click.item_id for prefix in prefixes)
        types.update(prefix.click.type for prefix in prefixes)
        positions.update(prefix.position for prefix in prefixes)
        times += [min(click.timestamp for click in chunk), max(click.timestamp for click in chunk)]
    if not items:
        return None, items
    bot_count += sum(map(is_bot, sessionizer.close_all_sessions()))
    traffic = TrafficSummary(
        clicks=items.total(),
        types=dict(types.most_common()),
        duplicates=sessionizer.counters["duplicates"],
        late=sessionizer.counters["late"],
        items=len(items),
        sessions=positions[1],
        single_click_sessions=positions[1] - positions[2],
        longest_session=max(positions),
        first=min(times),
        last=max(times),
        shared_visitor=sessionizer.counters["shared_visitor"],
        misdated=sessionizer.counters["misdated"],
        robot_sessions=bot_count,
        revenue={currency: round(amount, 4) for currency, amount in revenue.items()},
        repeated_order_lines=sessionizer.counters["repeated_order_lines"],
        cart_removals=sessionizer.counters["cart_removals"],
        refunds=sessionizer.counters["refunds"],
        viewed_purchases=(
            sum(purchases[item] for item in viewed_ids) / purchases.total()
            if viewed_ids and purchases
            else None
        ),
    )
    return traffic, items


def _build_warnings(
    report: InputValidationReport, traffic: TrafficSummary, clicked: Iterable[str], catalog_ids: set[str]
) -> list[str]:
    """Return warnings for statistics that indicate a valid but incorrect field mapping."""
    warnings = []
    if not report.attributes:
        warnings.append(
            "No item has attributes, so no patterns will be mined. Give a catalogue with --items."
        )
    if catalog_ids and (report.coverage or 0) < _MIN_COVERAGE:
        unknown = next(item for item in clicked if item not in catalog_ids)
        warnings.append(format_id_mismatch(unknown, min(catalog_ids)))
    if traffic.single_click_sessions > _MAX_SINGLE_CLICK_FRACTION * traffic.sessions:
        warnings.append("Nearly all sessions have one click. Check input.visitor_id and input.session_id.")
    if traffic.longest_session >= _SESSION_LENGTH_WARNING_THRESHOLD:
        warnings.append("One session is huge. If its id stands for no visitor, add it to input.null_values.")
    if traffic.viewed_purchases is not None and traffic.viewed_purchases < _MIN_VIEWED_PURCHASES:
        warnings.append(
            f"Viewed and purchased ids hardly overlap: {traffic.viewed_purchases:.0%} of purchases are of an item "
            "that anyone viewed. If one item has several ids, list them in its catalogue entry's aliases."
        )
    if traffic.repeated_order_lines:
        warnings.append(
            f"Order lines that were sent again, and count once: {traffic.repeated_order_lines:,}."
        )
    if traffic.shared_visitor:
        warnings.append(
            f"Strangers share the visitor id '0', so {traffic.shared_visitor:,} clicks count as no visitor's."
        )
    if traffic.misdated:
        warnings.append(f"Clicks dated over a day after everyone else's: {traffic.misdated:,}.")
    if traffic.robot_sessions:
        warnings.append(
            f"Sessions too long or too fast for a person, which will not be learned: {traffic.robot_sessions:,}."
        )
    if traffic.duplicates > traffic.clicks:
        warnings.append("Most clicks repeat an event id, and count once. Check input.event_id.")
    return warnings
