import json

from tests.app.click_files import run_cli


def test_demo_detects_injected_drift_and_saves_dashboard(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_cli("demo", "--model", "neighbours", "--report", "report.json") == 0
    printed = capsys.readouterr()
    assert "Replaying" in printed.err
    assert printed.out.count("sessions later") == 5 and "not found" not in printed.out
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["metrics"]["hr@20"] > 2 * report["baseline"]["hr@20"]
    assert "hit_rate" in {alert["kind"] for alert in report["alerts"]}
    assert "lanterns" in (tmp_path / "nextclick-demo.html").read_text()


def test_short_demo_reports_undetected_drift_and_rejects_existing_state(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = ("demo", "--model", "popular", "--sessions", 100, "--state", "state")
    assert run_cli(*options) == 0
    assert capsys.readouterr().out.count("not found") == 5
    assert run_cli(*options) == 2
    assert "already holds state" in capsys.readouterr().err
