import json

import pytest

from nextclick.cli import main

START = 1_700_000_000_000
TRIANGLE = [["007", "=1+1"], ["007", "[red]hats"], ["=1+1", "[red]hats"]]


def run_cli(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code or 0


def replay_sessions(directory, sessions, items):
    rows = [
        f"s{number},{item},{START + 60_000 * number + position}"
        for number, session in enumerate(sessions)
        for position, item in enumerate(session)
    ]
    (directory / "clicks.csv").write_text("\n".join(["session_id,item_id,timestamp", *rows]))
    (directory / "items.csv").write_text(items)
    inputs = [directory / "clicks.csv", "--items", directory / "items.csv"]
    assert run_cli("replay", *inputs, "--model", "repeat", "--state", directory / "state") == 0
    return directory / "state"


@pytest.fixture(scope="module")
def state_path(tmp_path_factory):
    """A state with 1,500 single-category sessions, then 500 of which every tenth is a cycle of three categories."""
    sessions = ["abcaa" if number >= 1500 and number % 10 == 0 else "ddddd" for number in range(2000)]
    names = ["007", "=1+1", "[red]hats", "socks"]
    items = [f"{item}{copy},{name}" for item, name in zip("abcd", names, strict=True) for copy in ("", 2, 3)]
    return replay_sessions(tmp_path_factory.mktemp("shop"), sessions, "\n".join(["item_id,category", *items]))


def capture_stdout(capsys, *arguments):
    capsys.readouterr()
    assert run_cli(*arguments) == 0
    return capsys.readouterr().out


def capture_json_lines(capsys, *arguments):
    return [json.loads(line) for line in capture_stdout(capsys, *arguments, "--json").splitlines()]


def test_patterns_lists_compact_or_all_patterns(state_path, capsys):
    command = ["patterns", "--state", state_path, "--attribute", "category"]
    assert capture_json_lines(capsys, *command) == [
        {"edges": [["007", "007"], *TRIANGLE], "support": 50, "compact": True}
    ]
    everything = capture_json_lines(capsys, *command, "--all")
    assert len(everything) == 5
    assert {"edges": TRIANGLE, "support": 50, "compact": False} in everything
    assert len(capture_json_lines(capsys, *command, "--all", "--limit", 2)) == 2
    assert capture_json_lines(capsys, *command, "--min-support", 51) == []


def test_patterns_table_sorts_by_lift_and_omits_near_duplicates(state_path, capsys):
    table = capture_stdout(capsys, "patterns", "--state", state_path)
    assert "Lift" in table and table.count(" 50 ") == 1
    ranked = capture_json_lines(capsys, "patterns", "--state", state_path, "--sort", "lift", "--all")
    assert len(ranked) == 5 and ranked[0]["lift"] > ranked[-1]["lift"] > 40


def test_patterns_without_attribute_option_labels_each_row(state_path, capsys):
    assert [line["attribute"] for line in capture_json_lines(capsys, "patterns", "--state", state_path)] == [
        "category"
    ]
    assert "007 ↻, 007 ↔ =1+1, 007 ↔ [red]hats" in capture_stdout(capsys, "patterns", "--state", state_path)


def test_misspelled_attribute_gets_suggestion(state_path, capsys):
    assert run_cli("patterns", "--state", state_path, "--attribute", "categry") == 2
    assert "did you mean 'category'" in capsys.readouterr().err


def test_drift_lists_stored_alerts(state_path, capsys):
    [alert] = [
        line
        for line in capture_json_lines(capsys, "drift", "--state", state_path)
        if line["kind"] == "pattern"
    ]
    assert (alert["attribute"], alert["direction"]) == ("category", "up")
    assert alert["edges"] == [["007", "007"], *TRIANGLE]
    assert START + 1500 * 60_000 <= alert["start"] < alert["timestamp"]
    text = capture_stdout(capsys, "drift", "--state", state_path)
    assert alert["summary"] in text and alert["examples"][0] in text


def test_commands_report_empty_patterns_and_drift(tmp_path, capsys):
    state = replay_sessions(tmp_path, ["ab"], "item_id\na\nb")
    assert (
        capture_json_lines(capsys, "drift", "--state", state)
        == capture_json_lines(capsys, "patterns", "--state", state)
        == []
    )
    assert "No drift" in capture_stdout(capsys, "drift", "--state", state)
    assert run_cli("patterns", "--state", state, "--attribute", "category") == 2
    assert "--items" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["patterns", "drift"])
def test_missing_state_directory_is_rejected_and_not_created(tmp_path, capsys, command):
    assert run_cli(command, "--state", tmp_path / "nowhere") == 2
    assert "holds no state" in capsys.readouterr().err
    assert not (tmp_path / "nowhere").exists()
