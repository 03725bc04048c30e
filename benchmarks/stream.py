"""Compares frozen, nightly and online learning on whole streams. Each row is one `nextclick replay` model.

Reports are kept in .cache/stream, and reused unless `--fresh` is given. `--svg` plots the first dataset.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zlib import crc32

import polars as pl

from benchmarks.common import DATA, ROOT, print_table

CACHE_DIRECTORY = ROOT / ".cache" / "stream"
DATASETS = ("diginetica", "yoochoose-days", "merch-store")
MODELS = {
    "online": "hybrid",
    "nightly": "hybrid learning.update_every=1d",
    "frozen after 7 days": "hybrid learning.freeze_after=7d",
    "FAPAT, online": "fapat",
    "CSPM, online": "cspm",
}
# The first three models are plotted.
PLOT_COLOURS = ("#3b6fe0", "#e8590c", "#0ca678")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 260, 44, 12, 34, 24


def load_or_run_replay(dataset: str, options: argparse.Namespace) -> dict[str, Any]:
    report = CACHE_DIRECTORY / f"{dataset}-{options.sample:g}-{options.seeds}-{options.models}.json"
    if options.fresh or not report.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        clicks, items = DATA / dataset / "clicks.parquet", DATA / dataset / "items.parquet"
        if options.sample < 1:
            frame, clicks = pl.read_parquet(clicks), CACHE_DIRECTORY / f"{dataset}.parquet"
            sampled = [crc32(str(name).encode()) < options.sample * 2**32 for name in frame["session_id"]]
            frame.filter(pl.Series(sampled)).write_parquet(clicks)
        command = [sys.executable, "-m", "nextclick", "replay", clicks, "--exclude=none", "--device=cpu"]
        command += [f"--model={model}" for model in list(MODELS.values())[: options.models]]
        command += [f"--seeds={options.seeds}", f"--report={report}", f"--html={report.with_suffix('.html')}"]
        subprocess.run(command + [f"--items={items}"] * items.exists(), check=True, stdout=subprocess.DEVNULL)
    return json.loads(report.read_text())


def iter_rows(dataset: str, report: dict[str, Any]) -> Iterator[list[str]]:
    differences = {
        row["model"]: "{:+.2f} ({:+.2f} to {:+.2f})".format(
            *(100 * row[key] for key in ("mean", "low", "high"))
        )
        for row in report["comparisons"]
        if (row["slice"], row["metric"]) == ("all", "hr@20")
    }
    for label, (name, model) in zip(MODELS, report["models"].items(), strict=False):
        accuracy = " / ".join(f"{100 * model['metrics'][metric]:.2f}" for metric in ("hr@20", "mrr@20"))
        yield [dataset, label, accuracy, differences.get(name, "")]


def render_svg(dataset: str, timeline: dict[str, Any]) -> str:
    """Plot HR@20 over time, in colours that are legible on light and dark pages. Ticks mark the drift alerts."""
    times, width_ms = timeline["starts"], timeline["span_ms"]
    series = [values["hr@20"] for values in timeline["models"].values()][: len(PLOT_COLOURS)]
    max_percent = 10 * (int(10 * max(map(max, series))) + 1)

    def compute_x(time: float) -> float:
        return round(LEFT + (time - times[0]) / (times[-1] + width_ms - times[0]) * (WIDTH - LEFT - RIGHT), 1)

    def compute_y(percent: float) -> float:
        return round(HEIGHT - BOTTOM - percent / max_percent * (HEIGHT - TOP - BOTTOM), 1)

    parts = [f'<text x="0" y="14">HR@20 on {dataset}</text>']
    for percent in range(0, max_percent + 1, 10):
        y = compute_y(percent)
        parts.append(f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="#888" stroke-opacity=".25"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{percent}%</text>')
    for time in times[: -1 - len(times) // 12 : max(len(times) // 6, 1)]:
        date = datetime.fromtimestamp(time / 1000, UTC)
        parts.append(f'<text x="{compute_x(time)}" y="{HEIGHT - 6}">{date.day} {date:%b}</text>')
    for index, (label, colour, values) in enumerate(zip(MODELS, PLOT_COLOURS, series, strict=False)):
        points = " ".join(
            f"{compute_x(time + width_ms / 2)},{compute_y(100 * value)}"
            for time, value in zip(times, values, strict=True)
        )
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{280 + 80 * index}" y="14" fill="{colour}">— {label}</text>')
    if alert_times := [
        alert["timestamp"]
        for alert in timeline["alerts"]
        if times[0] <= alert["timestamp"] <= times[-1] + width_ms
    ]:
        ticks = "".join(f"M{compute_x(time)} {compute_y(0)}v-8" for time in alert_times)
        parts.append(f'<path d="{ticks}" stroke="#888" stroke-width="1.5"/>')
        parts.append(f'<text x="{WIDTH - RIGHT}" y="14" text-anchor="end">| drift alert</text>')
    style = 'font-family="sans-serif" font-size="12" fill="#888"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {style}>'
    return "\n".join([header, *parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=DATASETS)
    parser.add_argument("--sample", type=float, default=1, help="replay this fraction of the sessions")
    parser.add_argument(
        "--models", type=int, default=len(MODELS), choices=range(2, len(MODELS) + 1), help="use the first N"
    )
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--svg", type=Path, metavar="FILE.svg")
    parser.add_argument("--fresh", action="store_true")
    options, reports = parser.parse_args(), {}

    def iter_all_rows() -> Iterator[list[str]]:
        for dataset in options.datasets:
            reports[dataset] = load_or_run_replay(dataset, options)
            yield from iter_rows(dataset, reports[dataset])

    print_table(["Stream", "Model", "HR@20 / MRR@20", "HR@20 minus online"], iter_all_rows())
    if options.svg:
        dataset = options.datasets[0]
        options.svg.write_text(render_svg(dataset, reports[dataset]["over_time"]), encoding="utf-8")


if __name__ == "__main__":
    main()
