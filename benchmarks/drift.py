"""Measures drift detection delay and false alert rate with default settings, compared with ADWIN.

Changes are injected into Diginetica's shuffled sessions, mostly by replacing sessions with a triangle of three
categories. nextclick tracks all patterns. ADWIN gets a 0/1 indicator of the injected pattern for each session.
Delays are counted in sessions, so the results do not depend on the machine.
"""

import argparse
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from zipfile import ZipFile

import numpy as np
import polars as pl
from river.drift import ADWIN

from benchmarks.common import DATA, print_table
from benchmarks.sessions import iter_miner_batches, read_sessions
from nextclick_miner.clock import DAY, HOUR, WEEK
from nextclick_miner.drift.alerts import Alert
from nextclick_miner.drift.formatting import format_timestamp
from nextclick_miner.drift.monitor import DriftMonitor
from nextclick_miner.miner import Miner
from nextclick_miner.settings import DriftSettings

STATIONARY_SESSIONS, MAX_DELAY_SESSIONS = 100_000, 60_000
SESSION_INTERVAL_MS = 40_000  # approximately Diginetica's rate
ROUTE = ["planted a", "planted b", "planted c", "planted a"]
NIGHT, WEEKEND = ([f"{name} {value}" for value in "abca"] for name in ("night", "weekend"))
WEEK_SESSIONS = 20_000
UCI_CATEGORIES = {1: "trousers", 2: "skirts", 3: "blouses", 4: "sale"}
SALE_DAY = int(datetime(2015, 11, 11, tzinfo=UTC).timestamp()) * 1000
# (case, fraction of sessions before, fraction after, target)
CHANGES = [
    ("A new pattern in 1% of sessions", 0, 0.01, "within 500 sessions"),
    ("A pattern at 1% doubles", 0.01, 0.02, "no later than ADWIN"),
    ("A pattern at 1% halves", 0.01, 0.005, "no later than ADWIN"),
    ("A pattern at 0.1% doubles", 0.001, 0.002, "found in 15 of 20 seeds"),
]


def detect_alerts(sessions: pl.DataFrame) -> Iterator[Alert]:
    miner, monitor = Miner(28 * DAY), DriftMonitor(DriftSettings())
    for ends, offsets, values in iter_miner_batches(sessions, 1024):
        yield from monitor.observe_sessions(miner.add_sessions(ends, offsets, values), [""] * len(ends))


def shuffle_sessions(sessions: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    return sessions.select("category")[rng.permutation(len(sessions))].with_columns(
        end=pl.int_range(pl.len()) * SESSION_INTERVAL_MS
    )


def detect_adwin_alarms(values: np.ndarray) -> Iterator[int]:
    detector = ADWIN()
    for position, value in enumerate(values.astype(float).tolist()):
        detector.update(value)
        if detector.drift_detected:
            yield position


def replace_sessions(sessions: pl.DataFrame, mask: np.ndarray, route: list[str] | pl.Series) -> pl.DataFrame:
    return sessions.with_columns(category=pl.when(pl.Series(mask)).then(route).otherwise("category"))


def get_alert_values(alert: Alert) -> set[str]:
    return {value for edge in alert.edges or [] for value in edge} or {alert.value or ""}


def measure_delay(stream: pl.DataFrame, start: int, is_expected: Callable[[Alert], bool]) -> float:
    """Return the number of sessions from `start` to the first alert that satisfies `is_expected`, or infinity."""
    ends = stream["end"].to_numpy()
    times = (
        alert.timestamp
        for alert in detect_alerts(stream)
        if is_expected(alert) and alert.timestamp >= ends[start]
    )
    return next((int(np.searchsorted(ends, time)) + 1 - start for time in times), math.inf)


def compare_delays(sessions: pl.DataFrame, before: float, after: float, seed: int) -> tuple[float, float]:
    """Return the detection delays of nextclick and ADWIN for a rate change from `before` to `after`."""
    rng, direction = np.random.default_rng(seed), "up" if after > before else "down"
    injected_mask = rng.random(STATIONARY_SESSIONS + MAX_DELAY_SESSIONS) < np.repeat(
        [before, after], [STATIONARY_SESSIONS, MAX_DELAY_SESSIONS]
    )
    stream = replace_sessions(shuffle_sessions(sessions, rng).head(len(injected_mask)), injected_mask, ROUTE)
    ours = measure_delay(
        stream,
        STATIONARY_SESSIONS,
        lambda alert: (get_alert_values(alert), alert.direction) == (set(ROUTE), direction),
    )
    return ours, next(
        (
            position + 1 - STATIONARY_SESSIONS
            for position in detect_adwin_alarms(injected_mask)
            if position >= STATIONARY_SESSIONS
        ),
        math.inf,
    )


def build_seasonal_stream(
    sessions: pl.DataFrame, seed: int, doubling: list[str] | None = None
) -> pl.DataFrame:
    """Return eight weeks of sessions with daily and weekly seasonality, at UTC+5:30.

    Each route is in 1% of sessions. The route `doubling` is in 2% from `STATIONARY_SESSIONS` on.
    """
    rng = np.random.default_rng(seed)
    session_indices = np.arange(8 * WEEK_SESSIONS)
    stream = (
        shuffle_sessions(sessions, rng)
        .head(len(session_indices))
        .with_columns(end=session_indices * (WEEK // WEEK_SESSIONS))
    )
    local = stream["end"].to_numpy() + 11 * HOUR // 2
    night, weekend = np.where(local % DAY < 8 * HOUR, 10, 1), np.where(local % WEEK >= 5 * DAY, 5, 1)
    uniform = rng.random(len(session_indices))
    for route_index, (route, seasonality) in enumerate(
        [(NIGHT, night), (WEEKEND, weekend), (ROUTE, np.ones(len(session_indices)))]
    ):
        fraction = (
            0.01
            * seasonality
            / seasonality.mean()
            * np.where((session_indices >= STATIONARY_SESSIONS) & (route is doubling), 2, 1)
        )
        stream = replace_sessions(
            stream, (route_index / 3 <= uniform) & (uniform < route_index / 3 + fraction), route
        )
    return stream


def measure_category_doubling(sessions: pl.DataFrame, rank: int, seed: int) -> tuple[float, int]:
    """Double the rate of sessions that start in the category of `rank`.

    Return the detection delay, and the number of alerts on that category in the next 20,000 sessions.
    """
    rng = np.random.default_rng(seed)
    stream = shuffle_sessions(sessions, rng).head(STATIONARY_SESSIONS + 20_000)
    first_categories = sessions["category"].list.first()
    value = first_categories.value_counts(sort=True)["category"][rank]
    category_sessions = sessions["category"].filter(first_categories == value)
    mask = (rng.random(len(stream)) < len(category_sessions) / (len(sessions) - len(category_sessions))) & (
        np.arange(len(stream)) >= STATIONARY_SESSIONS
    )
    stream = replace_sessions(
        stream, mask, category_sessions.sample(len(stream), with_replacement=True, seed=seed)
    )
    alerts = [
        alert
        for alert in detect_alerts(stream)
        if alert.timestamp >= STATIONARY_SESSIONS * SESSION_INTERVAL_MS
    ]
    found = (
        alert.timestamp // SESSION_INTERVAL_MS + 1 - STATIONARY_SESSIONS
        for alert in alerts
        if alert.value == value
    )
    return next(found, math.inf), sum(value in get_alert_values(alert) for alert in alerts)


def read_uci_sessions() -> pl.DataFrame:
    with ZipFile(DATA / "raw" / "uci" / "e-shop clothing 2008.csv.zip") as archive:
        clicks = pl.read_csv(archive.read("e-shop clothing 2008.csv"), separator=";").sort(
            "session ID", "order"
        )
    sessions = clicks.group_by("session ID", maintain_order=True).agg(
        category=pl.col("page 1 (main category)").replace_strict(UCI_CATEGORIES),
        colour=pl.col("colour").cast(pl.String),
        day=pl.date("year", "month", "day").first().dt.epoch("ms"),
    )
    return sessions.with_columns(end=pl.col("day") + (pl.int_range(pl.len()) * DAY // pl.len()).over("day"))


def format_delays(runs: tuple[float, ...]) -> str:
    found = [delay for delay in runs if delay < math.inf]
    middle = statistics.median(runs)
    typical = f"median {middle:,.0f}" if middle < math.inf else f"median over {MAX_DELAY_SESSIONS:,}"
    span = f" ({min(found):,.0f} to {max(found):,.0f})" if found else ""
    return f"{typical}{span}; found in {len(found)} of {len(runs)}"


def format_kind_counts(alerts: list[Alert]) -> str:
    kinds = Counter(alert.kind.replace("_", " ") for alert in alerts)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()) or "none"


Row = tuple[str, str, str, str]


def measure_injected_patterns(diginetica: pl.DataFrame, seeds: range) -> Iterator[Row]:
    for case, before, after, target in CHANGES:
        our_runs, adwin_runs = zip(
            *(compare_delays(diginetica, before, after, seed) for seed in seeds), strict=True
        )
        yield case, target, format_delays(our_runs), format_delays(adwin_runs)


def measure_false_alerts(diginetica: pl.DataFrame, seeds: range) -> Iterator[Row]:
    false_alerts = [
        alert
        for seed in seeds
        for alert in detect_alerts(shuffle_sessions(diginetica, np.random.default_rng(seed)))
    ]
    session_count = len(seeds) * len(diginetica)
    rate = len(false_alerts) * 90_000 / session_count
    ours = f"{rate:.2f} per 90,000 (in {session_count:,} sessions: {format_kind_counts(false_alerts)})"
    yield "Diginetica, shuffled", "at most 1 alert per 90,000 sessions", ours, ""


def measure_value_changes(diginetica: pl.DataFrame, seeds: range) -> Iterator[Row]:
    for rank, name in ((0, "commonest"), (4, "fifth commonest")):
        runs, counts = zip(
            *(measure_category_doubling(diginetica, rank, seed) for seed in seeds), strict=True
        )
        ours = f"{format_delays(runs)}; {counts.count(1)} with exactly one alert"
        yield f"The {name} category doubles", "one alert within 2,500 sessions", ours, ""


def measure_seasonal_streams(diginetica: pl.DataFrame, seeds: range) -> Iterator[Row]:
    late = [
        [a for a in detect_alerts(build_seasonal_stream(diginetica, seed)) if a.timestamp >= 2 * WEEK]
        for seed in seeds
    ]
    counts = ", ".join(str(len(run)) for run in late)
    ours = f"{counts} ({format_kind_counts([alert for run in late for alert in run])})"
    yield "Eight weeks with a night and a weekend route", "at most 2 alerts after the second week", ours, ""
    for name, route in (("steady", ROUTE), ("night", NIGHT), ("weekend", WEEKEND)):

        def is_expected(alert: Alert, route: list[str] = route) -> bool:
            return alert.direction == "up" and get_alert_values(alert) <= set(route)

        runs = tuple(
            measure_delay(build_seasonal_stream(diginetica, seed, route), STATIONARY_SESSIONS, is_expected)
            for seed in seeds
        )
        yield (
            f"The {name} route doubles in that shop",
            "within twice the usual delay",
            format_delays(runs),
            "",
        )


def measure_real_datasets(diginetica: pl.DataFrame, seeds: range) -> Iterator[Row]:
    tmall = read_sessions("tmall")
    alerts = list(detect_alerts(tmall))
    alarms = tmall["end"].to_numpy()[list(detect_adwin_alarms(tmall["category"].list.len().to_numpy()))]
    on_length = f"{(alarms >= SALE_DAY).sum()} alarms on session length"
    sale = [alert for alert in alerts if alert.timestamp >= SALE_DAY]
    yield "Tmall's 11 November", "found, in at most 10 alerts", format_alerts(sale), on_length
    fifths = [
        [a for a in detect_alerts(tmall.gather_every(5, part)) if a.timestamp >= SALE_DAY]
        for part in range(5)
    ]
    ours = "; ".join(
        f"{format_kind_counts(run)}, from {format_timestamp(run[0].timestamp)}" if run else "none"
        for run in fifths
    )
    yield "The same, on each fifth of the sessions", "found within the day", ours, ""
    yield "Tmall in its real order", "", format_kind_counts(alerts), f"{len(alarms)} alarms on session length"
    alarm_count = len(list(detect_adwin_alarms(diginetica["category"].list.len().to_numpy())))
    ours = format_kind_counts(list(detect_alerts(diginetica)))
    yield "Diginetica in its real order", "", ours, f"{alarm_count} alarms on session length"
    yield (
        "UCI's clothing shop",
        "the rise of sale, in at most 25 alerts",
        format_alerts(list(detect_alerts(read_uci_sessions()))),
        "",
    )


def format_alerts(alerts: list[Alert]) -> str:
    return "<br>".join(
        [
            format_kind_counts(alerts),
            *(f"{format_timestamp(alert.timestamp)} {alert.summary}" for alert in alerts),
        ]
    )


PARTS = {
    "quiet": measure_false_alerts,
    "planted": measure_injected_patterns,
    "value": measure_value_changes,
    "rhythm": measure_seasonal_streams,
    "real": measure_real_datasets,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0, help="the detector was tuned on 100 and up")
    options = parser.parse_args()
    diginetica, seeds = (
        read_sessions("diginetica"),
        range(options.first_seed, options.first_seed + options.seeds),
    )
    rows = (row for part in options.parts for row in PARTS[part](diginetica, seeds))
    print_table(["Case", "Target", "nextclick", "ADWIN"], rows)


if __name__ == "__main__":
    main()
