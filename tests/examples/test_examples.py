"""Runs the examples and the documentation's code blocks unmodified."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import polars as pl
import pytest

from nextclick.settings import Settings, load_settings
from nextclick.settings.rules import Rules
from tests.app.sample_data import start_server_process

ROOT = Path(__file__).parents[2]
EXPECTED_OUTPUT = {
    "learn_and_recommend.py": [
        "After a tent: stove",
        "Up to 50: ['lantern', 'pan']",
        "Stove on offer: False",
        "In 75 sessions: [('cooking', 'light'), ('cooking', 'shelter'), ('light', 'shelter')]",
        "After a kayak: pan",
    ],
    "data_frames.py": ["Positions: [1, 2, 1, 2, 3]", "For bob: ['007', '010']"],
}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example_prints_expected_output(path, capsys):
    runpy.run_path(path)
    assert capsys.readouterr().out.splitlines() == EXPECTED_OUTPUT[path.name]


def test_python_docs_code_prints_documented_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(read_code_blocks("reference/python.md", "python")), {})
    assert capsys.readouterr().out == "".join(read_code_blocks("reference/python.md", "text"))


def test_docs_cover_all_settings_and_rules_and_toml_examples_load(tmp_path):
    page = (ROOT / "docs" / "reference/configuration.md").read_text()
    for key in set(Settings.__struct_fields__) - {"from_file"}:
        assert any(name in page for name in (f"`{key}`", f"`[{key}]`", f"`[{key}.NAME]`")), key
    for key in Rules.__struct_fields__:
        assert f"`{key}`" in (ROOT / "docs" / "reference/rules.md").read_text()
    for text in [
        *read_code_blocks("reference/configuration.md", "toml"),
        *read_code_blocks("guides/experiments.md", "toml"),
        (ROOT / "examples" / "shop.toml").read_text(),
    ]:
        (tmp_path / "shop.toml").write_text(text)
        assert load_settings(tmp_path / "shop.toml") != Settings()


def test_quickstart_commands_return_filtered_recommendations(data_directory, tmp_path, monkeypatch):
    export = data_directory / "raw" / "rees46" / "2019-Oct.csv"
    (tmp_path / export.name).symlink_to(export)
    monkeypatch.chdir(tmp_path)
    install, replay, serve, curl = map(shlex.split, read_code_blocks("tutorial.md", "sh")[0].splitlines())
    assert install == ["make", "install"] and serve[1:] == ["serve", "--state", "shop", "&"]

    subprocess.run([sys.executable, "-m", "nextclick", *replay[1:]], check=True)
    with start_server_process("shop") as (_, url):
        response = httpx.get(curl[-1].replace("127.0.0.1:8000", url), trust_env=False, timeout=60).json()
    rows = pl.read_csv(export, infer_schema=False, truncate_ragged_lines=True)
    products = {row["product_id"]: row for row in rows.iter_rows(named=True) if row["price"]}
    found = [products[item["item_id"]] for item in response["items"]]
    assert len(found) == 3 and all(row["brand"] == "xiaomi" and float(row["price"]) <= 300 for row in found)
    assert not response["items"][0]["reason"].startswith("fallback")
