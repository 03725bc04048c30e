import os
import subprocess
import sys

import pytest

from nextclick import Recommender, cli

HEAVY_MODULES = {
    "torch",
    "numba",
    "numpy",
    "polars",
    "river",
    "scipy",
    "confluent_kafka",
    "fastapi",
    "plotly",
}


def run_and_capture(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.main([str(argument) for argument in arguments])
    return exit_info.value.code, *capsys.readouterr()


def test_help_imports_no_heavy_modules():
    code = "import sys, nextclick.cli\ntry: nextclick.cli.main(['--help'])\nfinally: print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(command in output for command in cli.COMMANDS)
    assert HEAVY_MODULES.isdisjoint(output.split())


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(capsys, command):
    code, out, _ = run_and_capture(capsys, command, "--help")
    assert code == 0 and command in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--window", "soon"], "window is 'soon'"),
        (["--set", "rules.onyl.brand=x"], "did you mean 'only'"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--items", "absent.csv", "--port", "0"], "absent.csv"),
    ],
)
def test_user_error_prints_message_and_creates_no_directory(capsys, tmp_path, options, message):
    code, out, err = run_and_capture(capsys, "serve", "--state", tmp_path / "state", *options)
    assert (code, out) == (2, "")
    assert message in err and "Traceback" not in err
    assert not (tmp_path / "state").exists()


def test_invalid_state_path_is_named_in_error(capsys, tmp_path):
    (tmp_path / "file").touch()
    for state in (tmp_path / "file", tmp_path / "file" / "below"):
        code, _, err = run_and_capture(capsys, "serve", "--state", state, "--port", "0")
        assert code == 2 and str(state) in err


def test_unencodable_character_is_escaped_on_stdout(tmp_path):
    Recommender(model="popular").save(tmp_path)
    command = [sys.executable, "-m", "nextclick", "forget", "café", "--state", tmp_path]
    assert b"caf\\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
