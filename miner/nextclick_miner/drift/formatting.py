"""Formats alerts as text for the terminal, the dashboard and webhooks."""

from datetime import UTC, datetime

from nextclick_miner.drift.alerts import Alert
from nextclick_miner.graphlets.shapes import format_pattern

# Per signal: the title, the subject of the summary, and the number format.
_SIGNALS = {
    "session_length": ("Session length", "Clicks per session", ".1f"),
    "hit_rate": ("Hit rate", "The hit rate", ".1%"),
    "loss": ("Training loss", "The model's loss", ".2f"),
    "new_items": ("New items", "The share of clicks on new items", ".1%"),
    "traffic": ("Traffic", "Sessions per six hours", ",.0f"),
}


def format_title_and_summary(alert: Alert) -> tuple[str, str]:
    verb = "rose" if alert.direction == "up" else "fell"
    if alert.attribute is None:
        title, subject, style = _SIGNALS.get(alert.kind, (alert.kind, alert.kind, ".3g"))
        return title, f"{subject} {verb} from {alert.before:{style}} to {alert.after:{style}}."

    def get_display_name(value: str | None) -> str:
        return alert.names.get(value or "", value or "")

    if alert.kind == "rename":
        change = f"{alert.former_value} is now called {get_display_name(alert.value)}"
        return change, f"The {alert.attribute} {change}. Its history carries over."
    if not alert.before:
        change = f"appeared, in {format_percent(alert.after)}"
    elif not alert.after:
        change = f"vanished from {format_percent(alert.before)}"
    else:
        change = f"{verb} from {format_percent(alert.before)} to {format_percent(alert.after)}"
    if alert.edges is None:
        return get_display_name(
            alert.value
        ), f"The {alert.attribute} {get_display_name(alert.value)} {change} of views."
    route = format_pattern(
        [(get_display_name(first), get_display_name(second)) for first, second in alert.edges]
    )
    return route, f"The {alert.attribute} {alert.kind} {route} {change} of sessions."


def format_details(alert: Alert) -> list[str]:
    """Return the sentences that follow the summary. They contain no session ids."""
    lines = [] if alert.kind == "rename" else [f"Since about {format_timestamp(alert.start)}."]
    if alert.items:
        drivers = (
            f"{item.name} ({format_percent(item.before)} to {format_percent(item.after)})"
            for item in alert.items
        )
        lines.append(f"Items that drove it, by share of views: {', '.join(drivers)}.")
    if conversion := alert.conversion:
        lines.append(
            f"{format_percent(conversion.rate)} of these {conversion.sessions:,} sessions had a purchase, "
            f"against {format_percent(conversion.overall)} of all."
        )
    if alert.related_count:
        label = "Values renamed with it" if alert.kind == "rename" else "Changes that came with it"
        lines.append(f"{label}: {alert.related_count:,}.")
    return lines


def format_timestamp(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp / 1000, UTC):%Y-%m-%d %H:%M} UTC"


def format_percent(fraction: float) -> str:
    return f"{float(f'{100 * fraction:.2g}'):g}%"
