"""The small payload that a live dashboard polls: metrics, timeline, alerts and experiment results."""

from collections.abc import Iterator
from typing import Any, get_args

import msgspec

from nextclick.http.dashboard.view import DashboardView, get_display_names
from nextclick_miner.drift.alerts import Alert, Related
from nextclick_online_model.settings import Kind

MAX_ALERTS = 200
KINDS: tuple[Kind, ...] = get_args(Kind)


def list_mined_attributes(view: DashboardView) -> list[str]:
    """Return the attributes that have patterns, in catalogue order."""
    with view.lock:
        mined = [*view.learner.mining.miner.attributes, *view.remote_attributes]
    return list(dict.fromkeys([*(name for name in view.catalog.attributes if name in mined), *mined]))


def build_overview(view: DashboardView) -> dict[str, Any]:
    with view.lock:
        monitor = view.learner.monitor
        headline = monitor.metrics[-3:-1]
        serving_data = {
            "model": view.model_label,
            "catalog_revision": view.catalog.revision,
            "has_images": view.catalog.find_attribute_by_role("image") is not None,
            "headline": headline,
            "summary": monitor.get_summary(),
            "timeline": monitor.get_timeline(headline),
            "samples": list(monitor.samples),
        }
        drift = view.learner.mining.drift
        alerts = list(drift.alerts)
        if view.remote_alerts:
            distinct = {alert.id: alert for alert in (*view.remote_alerts, *alerts)}
            alerts = sorted(distinct.values(), key=lambda alert: alert.timestamp)
        numbered_alerts = list(enumerate(alerts, 1))[-MAX_ALERTS:]
        charts = drift.get_alert_charts()
        learner_data = {
            "alerts": [
                msgspec.to_builtins(alert) | {"number": number, "chart": charts.get(alert.id)}
                for number, alert in numbered_alerts
            ],
            "adaptations": [
                adaptation._asdict() for adaptation in view.learner.version.model.get_adaptations()
            ],
            "default_list": "together"
            if drift.count_subjects("together") > 10 * drift.count_subjects("step")
            else "patterns",
            "drift": {"seen": drift.sessions, "needed": drift.sessions_needed},
            "results": view.learner.results.build_report(),
        }
        values = [value for _, alert in numbered_alerts for value in _iter_alert_values(alert)]
    return (
        serving_data
        | learner_data
        | {
            "attributes": list_mined_attributes(view),
            "kinds": KINDS,
            "names": get_display_names(view, values),
        }
    )


def _iter_alert_values(alert: Alert) -> Iterator[tuple[str, str]]:
    changes: list[Alert | Related] = [alert, *alert.related]
    for change in changes:
        for value in (change.value, *(value for edge in change.edges or () for value in edge)):
            if change.attribute is not None and value is not None:
                yield change.attribute, value
