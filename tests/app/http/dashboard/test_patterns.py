import csv
import io
from itertools import pairwise

from playwright.sync_api import expect

from nextclick.http.dashboard import counts
from nextclick.http.dashboard.view import DashboardView
from tests.app.http.dashboard.browser_helpers import export_csv, get_node_values, select_alert
from tests.app.http.dashboard.runtimes import (
    APRIL_14,
    CAMPING,
    DAY,
    SCRIPT_MARKUP,
    WINTER,
    create_cycle_runtime,
    find_alert,
    generate_spring_sessions,
)


def get_april_timestamp(day):
    return APRIL_14 + (day - 14) * DAY


def select_period(page, name, start, end):
    page.get_by_label(f"Start of period {name}").select_option(str(get_april_timestamp(start)))
    page.get_by_label(f"End of period {name}").select_option(
        end if end == "latest" else str(get_april_timestamp(end))
    )


def test_periods_keep_selection_track_latest_and_warn_on_overlap(open_live_page, spring_runtime):
    page = open_live_page(spring_runtime)
    select_period(page, "A", 14, 15)
    page.get_by_label("Start of period A").select_option(str(get_april_timestamp(17)))
    expect(page.locator("#periods")).to_contain_text("Period A does not end after it starts")
    page.get_by_label("End of period A").select_option(str(get_april_timestamp(18)))
    select_period(page, "B", 17, "latest")
    expect(page.locator("#periods option:checked")).to_have_text(
        ["17 Apr, 00:00", "18 Apr, 00:00", "17 Apr, 00:00", "the latest"]
    )
    expect(page.locator("#periods")).to_contain_text("A and B overlap")
    select_period(page, "B", 20, "latest")
    expect(page.locator("#periods .warning")).to_have_count(0)

    rising_card, falling_card = (page.locator(f"#{name} .card").first for name in ("rising", "falling"))
    assert (get_node_values(rising_card), get_node_values(falling_card)) == (set(CAMPING), set(WINTER))
    expect(page.locator("#rising .card .badge")).to_contain_text(["appeared", "unclear"])


def test_csv_export_has_exact_pattern_step_and_value_counts(open_saved_page, spring_runtime):
    page, days = open_saved_page(spring_runtime), {"a": (14, 16), "b": (21, 23)}
    for side, period in days.items():
        select_period(page, side.upper(), *period)
    page.get_by_role("button", name="category", exact=True).click()

    def export_first_row(table_name, search):
        page.get_by_role("button", name=table_name, exact=True).click()
        expect(page.locator("#pattern-count")).to_contain_text(table_name.lower())
        page.get_by_label("Search values").fill(search)
        return next(csv.DictReader(io.StringIO(export_csv(page))))

    pattern, step = (
        export_first_row("Patterns", "tents stoves lanterns"),
        export_first_row("Steps", "tents stoves"),
    )
    value = export_first_row("Values", "tents")
    assert pattern["pattern"] == "lanterns ↔ stoves | lanterns ↔ tents | stoves ↔ tents"
    assert min(float(row["evidence"]) for row in (pattern, step, value)) > 4
    sessions = generate_spring_sessions()
    for side, (first, last) in days.items():
        walks = [
            [item.split("-")[0] for item in s.items]
            for s in sessions
            if get_april_timestamp(first) <= s.end < get_april_timestamp(last)
        ]
        steps = [set(map(frozenset, pairwise(walk))) for walk in walks]
        assert int(pattern[f"{side}_sessions"]) == len(walks)
        assert int(pattern[f"{side}_with_pattern"]) == sum(
            set(map(frozenset, pairwise(CAMPING * 2))) <= session_steps for session_steps in steps
        )
        assert int(step[f"{side}_with_step"]) == sum(
            frozenset(CAMPING[:2]) in session_steps for session_steps in steps
        )
        assert int(value[f"{side}_with_value"]) == sum(walk.count("tents") for walk in walks)


def test_search_finds_alert_by_title_from_any_list(open_live_page, spring_runtime):
    page, alert = open_live_page(spring_runtime), find_alert(spring_runtime, CAMPING, "up")
    select_alert(page, alert)
    title = page.locator("#detail h2").inner_text()
    page.get_by_label("Search values").fill(title)
    expect(page.locator("#matches .card").first).to_have_attribute("aria-pressed", "true")
    page.get_by_role("button", name="brand", exact=True).click()
    expect(page.locator("#matches h3")).to_contain_text("matches")
    page.locator("#found-alerts button").first.click()
    expect(page.locator("#detail")).to_contain_text(alert.summary)


def test_search_ranks_exact_matches_first_and_requires_all_words(open_live_page):
    page = open_live_page(
        create_cycle_runtime(
            "kind", ("c40", "c41", "c42"), ("c43", "c44", "ac4"), ("c4", "x", "y"), ("p", "q", "r")
        )
    )
    page.get_by_label("Search values").fill("C4")
    expect(page.locator("#matches h3")).to_have_text("1 exact, 2 partial")
    assert get_node_values(page.locator("#matches .card").first) == {"c4", "x", "y"}
    page.get_by_label("Search values").fill("c4, q")
    expect(page.locator("#matches h3")).to_have_text("No pattern matches")


def test_graph_labels_do_not_overlap_for_long_or_japanese_names(open_live_page):
    japanese = (
        "スマートフォン・携帯電話",
        "ヘッドホンとイヤホン",
        "ノートパソコン周辺機器とアクセサリー",
        "家電",
    )
    long = ("electronics.smartphone", "electronics.audio.headphone", "2053013552326770905", "WWW MMM and WWW")
    page = open_live_page(create_cycle_runtime("kind", japanese, long))
    expect(page.locator("#frequent .card")).to_have_count(2)
    graphs = page.locator("#frequent .graph").evaluate_all(
        """graphs => graphs.map(graph => [...graph.querySelectorAll(".node")].map(node => {
            const [box, ...lines] = [...node.querySelectorAll("rect, text")].map(part => part.getBBox());
            const text = [...node.querySelectorAll("text")].map(line => line.textContent).join("");
            const spare = box.width - Math.max(...lines.map(line => line.width));
            return {text, left: box.x, right: box.x + box.width, spare};
        }))"""
    )
    for node in (node for graph in graphs for node in graph):
        assert node["spare"] > 4 and (
            0 <= node["left"] < node["right"] <= 110 or 110 <= node["left"] < node["right"] <= 220
        )
    assert {"…headphone", "…smartphone", long[2], japanese[1], "家電"} <= {
        node["text"] for graph in graphs for node in graph
    }


def test_markup_and_formulas_are_escaped_in_page_and_csv(open_saved_page):
    values = ("=1+1", 'a;@SUM(A1),"x"', SCRIPT_MARKUP, "2053013552326770905")
    page = open_saved_page(create_cycle_runtime("-<b>kind", values))
    assert get_node_values(page.locator("#detail")) == set(values)
    expect(page.get_by_role("group", name="Attribute")).to_have_text("-<b>kind")
    expect(page.locator("#clicks strong")).to_have_text([*values, values[0]])
    expect(page.locator("#recommended")).to_contain_text(SCRIPT_MARKUP)
    assert page.title() != "run" and page.locator("img").count() == 0
    text = export_csv(page)
    (row,) = csv.DictReader(io.StringIO(text))
    assert "=1+1" in row["pattern"] and ',"x"' in row["pattern"]
    for delimiter in ",;":
        cells = [cell for line in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in line]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_count_table_keeps_most_frequent_rows_above_limit(spring_runtime, monkeypatch):
    full_table = counts.build_count_table(DashboardView.from_runtime(spring_runtime), "category")
    monkeypatch.setattr(counts, "MAX_ROWS", 5)
    truncated_table = counts.build_count_table(DashboardView.from_runtime(spring_runtime), "category")
    assert truncated_table["total"] == full_table["total"] > 5
    assert (
        truncated_table["supports"] == full_table["supports"][:5]
        and truncated_table["starts"] == full_table["starts"][:6]
    )
