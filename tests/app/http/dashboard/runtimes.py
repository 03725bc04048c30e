"""Builds the synthetic runtimes that the dashboard tests display."""

from contextlib import contextmanager
from itertools import chain

from msgspec import structs

from nextclick.http.application import Application
from nextclick.http.dashboard.routes import build_dashboard_routes
from nextclick.http.dashboard.view import DashboardView
from nextclick.http.server import serve_in_thread
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import HttpSettings, load_settings
from nextclick_simulator.synthetic import Drift, Shop
from nextclick_streams.events import CatalogEntry, Click

HOUR, DAY = 3_600_000, 86_400_000
APRIL_14 = 1_744_588_800_000  # 2025
SCRIPT_MARKUP = "</script><script>document.title='run'</script><img src=x>"
CAMPING, WINTER = ("tents", "stoves", "lanterns"), ("coats", "scarves", "gloves")
SESSIONS_PER_DAY, DAYS = 400, 9


class RuntimeBackend:
    """Serves the most recently assigned `runtime`, so that all tests can share one server."""

    runtime = url = None

    @property
    def worker(self):
        return self.runtime.worker

    async def post_rule_change(self, change):
        with self.worker.lock:
            self.worker.engine.rule_log.apply_changes([change])


@contextmanager
def serve_dashboard(runtime=None, token=None):
    backend, settings = RuntimeBackend(), HttpSettings(port=0, token=token)
    backend.runtime = runtime
    routes = build_dashboard_routes(
        settings, lambda: backend, lambda _: DashboardView.from_runtime(backend.runtime)
    )
    with serve_in_thread(Application(settings, routes), settings) as backend.url:
        yield backend


def create_runtime(**settings):
    return EmbeddedRuntime(
        load_settings(model="neighbours", **{"catalog": {"attributes": ["category", "brand"]}} | settings)
    )


def process_clicks(runtime, clicks):
    for _ in runtime.process_stream([clicks]):
        pass
    return runtime


def create_spring_shop(*drifts):
    return Shop(300, drifts=drifts, sessions_per_day=SESSIONS_PER_DAY, start=APRIL_14)


def generate_spring_sessions():
    """Return sessions in which the `WINTER` pattern goes from 5% to 20% (17 and 18 April) to 1%, then `CAMPING`
    appears.
    """
    camping = Drift(6 * SESSIONS_PER_DAY, CAMPING, 0.0, 0.1)
    promoted = create_spring_shop(Drift(3 * SESSIONS_PER_DAY, WINTER, 0.05, 0.2), camping)
    later = create_spring_shop(Drift(0, WINTER, 0.01, 0.01), camping)
    first, rest = (
        list(chain(*shop.generate_sessions(DAYS * SESSIONS_PER_DAY))) for shop in (promoted, later)
    )
    return first[: 5 * SESSIONS_PER_DAY] + rest[5 * SESSIONS_PER_DAY :]


def convert_to_clicks(sessions):
    clicks = [
        Click(
            item,
            session.start + (session.end - session.start) * n // (len(session.items) - 1),
            session.visitor_id,
        )
        for session in sessions
        for n, item in enumerate(session.items)
    ]
    return sorted(clicks, key=lambda click: click.timestamp)


def load_catalog(runtime):
    """Add items to `runtime`, each with a price, an image URL and a title such as "Oak phones model 2"."""

    def add_attributes(index, entry):
        brand, category = entry.attributes["brand"], entry.attributes["category"]
        title = f"{brand} {category} model {entry.item_id.split('-')[1]}"
        extra_attributes = {
            "title": title,
            "price": 10.5 + index,
            "image_link": f"http://127.0.0.1:1/{index}.png",
        }
        return structs.replace(entry, attributes=entry.attributes | extra_attributes)

    runtime.worker.update_catalog(
        add_attributes(*numbered) for numbered in enumerate(create_spring_shop().entries())
    )
    return runtime


def create_small_runtime(session_count=341, **settings):
    return process_clicks(
        load_catalog(create_runtime(**settings)), list(chain(*create_spring_shop().clicks(session_count)))
    )


def create_cycle_runtime(attribute, *cycles):
    """Return a runtime in which eight visitors traverse each of `cycles` once. Item ids equal the values."""
    runtime = create_runtime(catalog={"attributes": [attribute]})
    runtime.worker.update_catalog(CatalogEntry(value, {attribute: value}) for value in chain(*cycles))
    walks = [[*values, values[0]] for values in cycles] * 8
    return process_clicks(
        runtime,
        [
            Click(item, APRIL_14 + n * HOUR + step, f"v{n}")
            for n, walk in enumerate(walks)
            for step, item in enumerate(walk)
        ],
    )


def find_alert(runtime, values, direction):
    def get_matching_values(alert):
        return {alert.value, *chain(*alert.edges or ())} & set(values)

    return next(
        alert
        for alert in runtime.learner.mining.drift.alerts
        if get_matching_values(alert) and alert.direction == direction
    )
