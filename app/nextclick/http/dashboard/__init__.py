"""The dashboard: one page, served live or saved as a file."""

from typing import TYPE_CHECKING, get_args

if TYPE_CHECKING:
    from nextclick.runtimes.embedded import EmbeddedRuntime


def render_saved_dashboard(runtime: EmbeddedRuntime) -> bytes:
    """Return the page with embedded data. It has no model, so responses for sample sessions are precomputed."""
    from nextclick.http.dashboard.counts import TableType, build_count_table
    from nextclick.http.dashboard.explorer import ListOptions, explore_sessions
    from nextclick.http.dashboard.overview import KINDS, build_overview
    from nextclick.http.dashboard.page import render_dashboard_page
    from nextclick.http.dashboard.view import DashboardView

    view = DashboardView.from_runtime(runtime)
    overview_data = build_overview(view)
    tables = {
        f"{table_type}-{index}": build_count_table(view, attribute, table_type)
        for index, attribute in enumerate(overview_data["attributes"])
        for table_type in get_args(TableType)
    }
    prefixes = {
        tuple(items[:length]) for items in overview_data["samples"] for length in range(len(items) + 1)
    }
    explorer_data = explore_sessions(runtime.worker, sorted({(), *prefixes}), KINDS, ListOptions())
    return render_dashboard_page({"overview": overview_data, "explored": explorer_data, **tables})
