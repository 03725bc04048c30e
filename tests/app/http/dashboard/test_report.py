from playwright.sync_api import expect

from tests.app.click_files import generate_shop_sessions, run_and_read_report, run_cli, write_sessions
from tests.app.http.dashboard.runtimes import SCRIPT_MARKUP


def test_evaluation_report_renders_charts_and_tables(page, tmp_path):
    periods = [name for name in ("first", SCRIPT_MARKUP, "third") for _ in range(100)]
    clicks = write_sessions(tmp_path / "clicks.csv", generate_shop_sessions(300), period=periods)
    options = ("--protocol", "periods", "--model", "popular,neighbours", "--html", tmp_path / "report.html")
    assert run_cli("evaluate", clicks, *options) == 0
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#about")).to_contain_text("clicks.csv · periods protocol")
    expect(page.locator("#best")).to_contain_text("neighbours leads popular by")
    expect(page.locator(".bar u")).to_have_count(4)
    expect(page.locator(".chart canvas")).to_have_count(2)
    expect(page.get_by_role("heading", name="Difference from popular")).to_be_visible()
    expect(page.get_by_role("cell", name=SCRIPT_MARKUP)).to_be_visible()


def test_replay_report_plots_accuracy_over_time_with_alerts(page, tmp_path):
    sessions = [[f"i{n % 5}", f"i{5 + n % 5}"] * (1 if n < 1_500 else 4) for n in range(2_000)]
    clicks = write_sessions(tmp_path / "clicks.csv", sessions, apart=600_000)
    models = ("--model", "neighbours", "--model", "popular learning.freeze_after=1d")
    report = run_and_read_report("replay", clicks, *models, "--html", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    alerts = report["over_time"]["alerts"]
    chart = page.locator(".chart", has=page.get_by_role("img", name="HR@20 over time"))
    expect(chart.locator("canvas")).to_be_visible()
    expect(chart.locator(".alert-line")).to_have_count(len(alerts))
    expect(page.get_by_role("img", name="HR@20 minus that of neighbours")).to_be_visible()
    expect(page.locator("#alerts")).to_contain_text(alerts[0]["summary"])
