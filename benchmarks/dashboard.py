"""Measures the dashboard's load and response times in Chromium, with all of Tmall's patterns."""

import argparse
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.common import DATA, describe_machine, format_median_range, print_table
from nextclick.http.application import Application
from nextclick.http.dashboard import render_saved_dashboard
from nextclick.http.dashboard.routes import build_dashboard_routes
from nextclick.http.dashboard.view import DashboardView
from nextclick.http.server import serve_in_thread
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import HttpSettings, load_settings
from nextclick_simulator.datasets import read_inputs

# Runs in the page: sets an input's value, and times the resulting render and layout.
_TIMED_INPUT = """async ([selector, value, event]) => {
    const [input, started] = [document.querySelector(selector), performance.now()];
    input.value = value ?? input.options[input.selectedIndex + 1].value;
    input.dispatchEvent(new Event(event));
    await new Promise((drawn) => setTimeout(drawn));
    document.body.offsetHeight;
    return performance.now() - started;
}"""


def build_tmall_runtime() -> EmbeddedRuntime:
    source, entries = read_inputs([DATA / "tmall" / "clicks.parquet"], DATA / "tmall" / "items.parquet")
    runtime = EmbeddedRuntime(load_settings(model="repeat", window="all"))
    runtime.worker.update_catalog(entries)
    for _ in runtime.process_stream(source.iter_chunks()):
        pass
    return runtime


def measure_page_times(browser: Browser, url: str, rounds: int) -> dict[str, list[float]]:
    """Return the load, compare and search times in ms. Each of `rounds` opens `url` with an empty cache."""
    times = defaultdict(list)
    for _ in range(rounds):
        page = browser.new_page()
        page.wait_for_timeout(2_000)  # Wait for the new window's processes to start.
        page.goto(f"{url}#attribute=category")
        times["load"].append(
            float(page.wait_for_selector("body[data-ready-ms]").get_attribute("data-ready-ms") or 0)
        )
        times["compare"].append(page.evaluate(_TIMED_INPUT, [".period select", None, "change"]))
        times["search"].append(page.evaluate(_TIMED_INPUT, ["#search", "1", "input"]))
        page.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    runtime, settings = build_tmall_runtime(), HttpSettings(port=0)
    miner = runtime.learner.mining.miner
    counts = {name: len(miner.get_frequent_patterns(name).masks) for name in miner.attributes}
    print(
        f"{describe_machine()}\nFrequent patterns: {', '.join(f'{name} {n:,}' for name, n in counts.items())}\n"
    )
    routes = build_dashboard_routes(settings, lambda: runtime, lambda _: DashboardView.from_runtime(runtime))
    app = Application(settings, routes)
    with (
        tempfile.TemporaryDirectory() as directory,
        serve_in_thread(app, settings) as url,
        sync_playwright() as playwright,
    ):
        file = Path(directory, "dashboard.html")
        file.write_bytes(render_saved_dashboard(runtime))
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        pages = {"live": url, f"saved, {file.stat().st_size / 1e6:.1f} MB": file.as_uri()}
        print_table(
            ["Page", "Load, all drawn", "Compare two periods", "Search"],
            (
                [
                    name,
                    *(
                        format_median_range(times, " ms")
                        for times in measure_page_times(browser, address, rounds).values()
                    ),
                ]
                for name, address in pages.items()
            ),
        )


if __name__ == "__main__":
    main()
