"""`nextclick demo`"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nextclick.cli import options
from nextclick_streams.errors import UserError

if TYPE_CHECKING:
    from nextclick_simulator.synthetic import Drift, Shop

ITEM_COUNT = 1_000
DAY_COUNT = 14
HOUR_MS, DAY_MS = 3_600_000, 86_400_000


def run_command(
    html: Annotated[Path, Option("--html", metavar="FILE.html", help="Save the dashboard here.")] = Path(
        "nextclick-demo.html"
    ),
    sessions: Annotated[
        int, Option("--sessions", min=100, max=1_000_000, help="How many visitors come.")
    ] = 8_000,
    out: options.Out = None,
    report: options.Report = None,
    state: options.State = None,
    config: options.Config = None,
    model: options.Model = None,
    exclude: options.Exclude = None,
    window: options.Window = None,
    min_support: options.MinSupport = None,
    seed: options.Seed = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Run a synthetic shop with planted drift through the system. Needs no broker, download or GPU."""
    import hashlib

    import msgspec

    from nextclick.offline.outputs import open_staged_outputs
    from nextclick.offline.replay.runner import ReplayRunner
    from nextclick.offline.replay.tables import print_replay_report
    from nextclick.state.directory import open_runtime
    from nextclick.state.settings_file import read_settings
    from nextclick.terminal import TextTable, print_line, print_status, print_table

    if state and read_settings(state):
        raise UserError(
            f"{state} already holds state, and the demo would mix its shop into it. Name a new folder."
        )
    print_status(f"A synthetic shop: {ITEM_COUNT:,} items and {sessions:,} visitors over {DAY_COUNT} days.")
    print_status("The first run also compiles the inner loops; later ones start at once.")
    overrides: dict[str, Any] = {
        "exclude": exclude,
        "window": window,
        "min_support": min_support,
        "set": set_,
    }
    with (
        open_staged_outputs({"--out": out, "--report": report, "--html": html}, [config]) as files,
        open_runtime(state, config, model=model, seed=seed, device=device, **overrides) as runtime,
    ):
        shop = _build_shop(sessions, runtime.settings.seed)
        runtime.worker.catalog.upsert_entries(shop.entries())
        chunks = list(shop.clicks(sessions))
        run = ReplayRunner(runtime)
        run.process_chunks(((chunk, None) for chunk in chunks), sum(map(len, chunks)), files.get("--out"))
        result = run.write_reports(files, hashlib.sha256(msgspec.json.encode(chunks)).hexdigest())
    print_replay_report(result, runtime)
    rows = [_format_drift_row(shop, drift, result["alerts"]) for drift in shop.drifts]
    rows += [_format_shift_row(shop, index, result["alerts"]) for index in shop.shift_indices]
    print_table(
        TextTable("Planted drift", ["Pattern", "Share of sessions", "Outcome"], rows, label_column_count=3)
    )
    print_line()
    print_line(f"Dashboard: {html.resolve().as_uri()}", "bold")
    if state:
        print_line(f"To try clicks of your own: nextclick serve --state {state}")


def _build_shop(session_count: int, seed: int) -> Shop:
    """Build a shop in which winter patterns decline, summer patterns rise, and then item popularity shifts."""
    from nextclick_simulator.synthetic import Drift, Shop, TasteShift

    changes: list[Drift | TasteShift] = [
        Drift(session_count * 36 // 100, ("coats", "scarves", "gloves"), before=0.07, after=0.01),
        Drift(
            session_count * 45 // 100, ("swimwear", "sunhats", "sandals", "towels"), before=0.01, after=0.05
        ),
        Drift(session_count * 52 // 100, ("skis", "boots", "goggles"), before=0.04, after=0.0),
        Drift(session_count * 62 // 100, ("tents", "stoves", "lanterns"), before=0.0, after=0.05),
        TasteShift(session_count * 75 // 100),
    ]
    sessions_per_day = session_count // DAY_COUNT
    # End one to two hours ago, so that a click with the current timestamp continues the stream.
    end = time.time_ns() // 1_000_000 // HOUR_MS * HOUR_MS - HOUR_MS
    return Shop(
        ITEM_COUNT,
        seed,
        changes,
        sessions_per_day=sessions_per_day,
        start=end - session_count * DAY_MS // sessions_per_day,
    )


def _format_drift_row(shop: Shop, drift: Drift, alerts: list[dict[str, Any]]) -> list[str]:
    """Return the table row for `drift`, with the delay of its first matching alert in `alerts`."""
    drift_time, direction = shop.get_start_time(drift.at), "up" if drift.after > drift.before else "down"
    alert_times = [
        alert["timestamp"]
        for alert in alerts
        if {value for edge in alert.get("edges") or () for value in edge} == set(drift.route)
        and alert["direction"] == direction
        and alert["timestamp"] >= drift_time
    ]
    outcome = _format_outcome(shop, drift_time, alert_times)
    return [", ".join(drift.route), f"{drift.before:.0%} to {drift.after:.0%}", outcome]


def _format_shift_row(shop: Shop, session_index: int, alerts: list[dict[str, Any]]) -> list[str]:
    shift_time = shop.get_start_time(session_index)
    alert_times = [
        alert["timestamp"]
        for alert in alerts
        if alert["kind"] == "hit_rate" and alert["timestamp"] >= shift_time
    ]
    return ["tastes shift, and the hit rate falls", "all", _format_outcome(shop, shift_time, alert_times)]


def _format_outcome(shop: Shop, change_time: int, alert_times: list[int]) -> str:
    if not alert_times:
        return "not found"
    return f"found {(alert_times[0] - change_time) * shop.sessions_per_day // DAY_MS:,} sessions later"
