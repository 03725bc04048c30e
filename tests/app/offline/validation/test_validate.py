import json

import pytest

from nextclick.cli import main

T = 1_700_000_000_000
HOUR = 3_600_000
# Unmodified public files -> (accepted clicks or catalogue rows, rejected rows).
PUBLISHED = {
    "diginetica/train-item-views.csv": (500, 0),
    "diginetica/train-item-views-renamed.csv": (12_391, 0),
    "diginetica/product-categories.csv": (184_047, 0),
    "otto/train.jsonl": (862, 0),
    "rees46/2019-Oct.csv": (17_434, 1),
    "retailrocket/events.csv": (100, 0),
    "retailrocket/category_tree.csv": (1_669, 0),
    "uci/e-shop clothing 2008.csv.zip": (165_474, 0),
    "yoochoose/rsc15_test.txt": (71_222, 0),
    "yoochoose/yoochoose-clicks.dat": (1_000, 0),
}


@pytest.fixture
def run_cli(capsys):
    def run_and_capture(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.err if status else output.out

    return run_and_capture


@pytest.fixture
def input_directory(tmp_path):
    rows = [f"ann,007,{T},e1,", f"ann,007,{T},e1,", f"ann,NA,{T + 1},e2,", f"ann,8,{T + HOUR},e3,"]
    rows += [f"bob,007,{T},e4,", f",007,{T},e5,", "bob,007,\x1b[2Jsoon,e6,"]
    (tmp_path / "clicks.csv").write_text("\n".join(["user,sku,time,event_id,page", *rows, ""]))
    (tmp_path / "items.csv").write_text("sku,title,brand,in_stock\n007,Boot,[bold]acme,1\nNA,Cap,,0\n")
    return tmp_path


def test_validate_prints_columns_times_sessions_coverage_and_rejects(run_cli, input_directory):
    output = " ".join(
        run_cli("validate", input_directory / "clicks.csv", "--items", input_directory / "items.csv").split()
    )
    expected = ["item_id <- sku", "not used page", "epoch ms", "1 duplicates", "sessions 3;", "2 rejected"]
    expected += ["clicks.csv line 7: no visitor_id", "75.0% of clicks", "1 unavailable", "[bold]acme"]
    expected += ["'title' is not mined"]
    assert [text for text in expected if text not in output] == []
    assert "\x1b" not in output


def test_json_output_is_one_line(run_cli, input_directory):
    [line] = run_cli(
        "validate", input_directory / "clicks.csv", "--items", input_directory / "items.csv", "--json"
    ).splitlines()
    findings = json.loads(line)
    assert (findings["traffic"]["sessions"], findings["traffic"]["single_click_sessions"]) == (3, 2)
    assert findings["attributes"] == [
        {"name": "brand", "items": 1, "values": 1, "examples": ["[bold]acme"], "coverage": 0.5}
    ]


def test_validate_accepts_catalog_without_clicks(run_cli, input_directory):
    for arguments in ([input_directory / "items.csv"], ["--items", input_directory / "items.csv"]):
        findings = json.loads(run_cli("validate", *arguments, "--json"))
        assert (findings["clicks"], findings["catalog_items"]) == (None, 2)


def test_mismatched_item_ids_produce_warning(run_cli, input_directory):
    (input_directory / "items.csv").write_text("sku,brand\n7,acme\n")
    assert "A click has '007', the catalogue has '7'" in run_cli(
        "validate", input_directory / "clicks.csv", "--items", input_directory / "items.csv"
    )


def test_option_suggested_in_error_fixes_mapping(run_cli, tmp_path):
    (path := tmp_path / "clicks.csv").write_text(f"Kunde,item_id,timestamp\nann,a,{T}\n")
    assert "--set input.visitor_id=COLUMN" in run_cli("validate", path, status=2)
    assert "<- Kunde" in run_cli("validate", path, "--set", "input.visitor_id=Kunde")


def test_clicks_with_unknown_columns_are_not_detected_as_catalog(run_cli, tmp_path):
    for header in ("session_id_hash,sku_hash,server_time_ms", "Sitzung,sku_hash,Zeit"):
        (path := tmp_path / "clicks.csv").write_text(f"{header}\ns,a,{T}\n")
        message = run_cli("validate", path, "--set", "input.item_id=sku_hash", status=2)
        assert "input.timestamp=" in message and "input.session_id=" in message


def test_validate_reports_shared_visitor_ids(run_cli, tmp_path):
    (path := tmp_path / "clicks.csv").write_text(f"visitor_id,session_id,item_id,timestamp\nguest,s,a,{T}\n")
    assert "count as no visitor: 'guest'" in " ".join(run_cli("validate", path).split())


def test_server_order_with_only_user_id_joins_session(run_cli, tmp_path):
    track = {"type": "track", "event": "Product Viewed", "userId": "u", "properties": {"sku": "a"}}
    order = {"event": "Order Completed", "properties": {"products": [{"sku": "a"}]}}
    events = [track | {"anonymousId": "c"}, track | order, track | {"anonymousId": "c"}]
    lines = [json.dumps(event | {"messageId": n, "timestamp": T + n}) for n, event in enumerate(events)]
    (path := tmp_path / "events.jsonl").write_text("\n".join(lines))
    traffic = json.loads(run_cli("validate", path, "--json"))["traffic"]
    assert (traffic["sessions"], traffic["types"]) == (1, {"view": 2, "purchase": 1})


def test_validate_requires_exactly_one_input_source(run_cli, input_directory):
    assert "Name what to check" in run_cli("validate", status=2)
    assert "not both" in run_cli("validate", input_directory / "clicks.csv", "--topic", "clicks", status=2)


def build_dataset_arguments(data, name):
    return [data / "raw" / name, *(["--format", "yoochoose"] if name.endswith(".dat") else [])]


@pytest.mark.parametrize("name", PUBLISHED)
def test_public_dataset_file_validates(run_cli, data_directory, name):
    findings = json.loads(run_cli("validate", *build_dataset_arguments(data_directory, name), "--json"))
    report = findings["clicks"] or findings["catalog"]
    assert (report["accepted"], sum(each["count"] for each in report["rejects"].values())) == PUBLISHED[name]


@pytest.mark.parametrize("name", [name for name, (count, _) in PUBLISHED.items() if count <= 1_000])
def test_public_dataset_file_replays_with_response_per_click(run_cli, data_directory, tmp_path, name):
    run_cli(
        "replay",
        *build_dataset_arguments(data_directory, name),
        "--model",
        "popular",
        "--out",
        tmp_path / "out.jsonl",
    )
    assert len((tmp_path / "out.jsonl").read_bytes().splitlines()) == PUBLISHED[name][0]


def test_validate_reports_bots_and_future_timestamps(run_cli, tmp_path):
    rows = [f"v{n},a,{T + n}" for n in range(3)] + [f"bot,i{n},{T + n * 100}" for n in range(60)]
    rows += [f"odd,a,{T + 900 * HOUR}"]
    (path := tmp_path / "clicks.csv").write_text("\n".join(["user,sku,time", *rows, ""]))
    findings = json.loads(run_cli("validate", path, "--json"))
    assert (findings["traffic"]["robot_sessions"], findings["traffic"]["misdated"]) == (1, 1)
    assert sum(note.endswith(": 1.") for note in findings["notes"]) == 2


def test_multi_value_attributes_count_every_value(run_cli, tmp_path):
    (path := tmp_path / "items.csv").write_text("id,genres\n1,Comedy|Horror\n2,Drama|Horror\n")
    [genres] = json.loads(run_cli("validate", path, "--json"))["attributes"]
    assert genres["examples"] == ["Horror", "Comedy", "Drama"]
