import pytest

from nextclick import Recommender
from nextclick.state.directory import StateDirectory, open_runtime
from nextclick.state.journal import Journal, JournalRecord
from nextclick_streams.events import Click, Context
from tests.app.cli.test_main import run_and_capture
from tests.app.sample_data import DAY, START, is_text_stored, make_clicks, train_recommender

# Random ids are incompressible, so they appear verbatim in the stored files.
VISITOR, SESSION, OTHER = "qZx7Kw2Rv9Jd", "Hb4Yt8Lm3Nc6", "Pf5Gs1Ue0Wa"


@pytest.fixture
def state_path(tmp_path):
    """A state saved twice, with a purchase in a closed session and with one open session."""
    recommender = train_recommender()
    recommender.observe(make_clicks(VISITOR, ["i1", "i2"], START + DAY, type="purchase", session_id=SESSION))
    recommender.save(tmp_path)
    with open_runtime(tmp_path) as runtime:
        runtime.process_clicks(
            [Click("i3", START + 2 * DAY, visitor, event_id=f"{visitor}-1") for visitor in (VISITOR, OTHER)]
        )
    assert is_text_stored(tmp_path, VISITOR) and is_text_stored(tmp_path, SESSION)
    return tmp_path


def test_deleted_id_is_absent_from_disk_after_restart_and_rollback(state_path, capsys):
    code, out, _ = run_and_capture(capsys, "forget", VISITOR, "--state", state_path)
    assert code == 0 and "sessions: 2" in out
    assert not is_text_stored(state_path, VISITOR) and not is_text_stored(state_path, SESSION)

    assert run_and_capture(capsys, "models", "rollback", "--state", state_path)[0] == 0
    with open_runtime(state_path) as runtime:
        assert runtime.worker.sessionizer.get_context(VISITOR) == Context()
        assert runtime.worker.sessionizer.get_context(OTHER).items == ("i3",)
    assert not is_text_stored(state_path, VISITOR)


def test_forget_deletes_id_from_journal_of_killed_server(state_path, capsys):
    with StateDirectory(state_path) as state_directory:
        state_directory.acquire_lock()
        state_directory.journal.append_record(
            JournalRecord([Click("i4", START + 2 * DAY, name) for name in (VISITOR, OTHER)])
        )
    assert run_and_capture(capsys, "forget", VISITOR, "--state", state_path)[0] == 0
    assert not is_text_stored(state_path, VISITOR)
    with open_runtime(state_path) as runtime:
        assert runtime.worker.sessionizer.get_context(OTHER).items == ("i3", "i4")


def test_forget_resolves_user_id_present_only_in_journal(state_path, capsys):
    with StateDirectory(state_path) as state_directory:
        state_directory.acquire_lock()
        state_directory.journal.append_record(
            JournalRecord([Click("i4", START + 2 * DAY, VISITOR, user_id="carl")])
        )
    assert run_and_capture(capsys, "forget", "carl", "--state", state_path)[0] == 0
    assert not is_text_stored(state_path, VISITOR) and is_text_stored(state_path, OTHER)


@pytest.mark.parametrize("step", ["erase_visitor", "stage_records", "apply_staged", "truncate_wal"])
@pytest.mark.parametrize("next_command", ["forget", "open"])
def test_interrupted_forget_is_finished_by_next_writer(state_path, monkeypatch, capsys, step, next_command):
    with open_runtime(state_path) as runtime:
        runtime.process_clicks([Click("i4", START + 2 * DAY, VISITOR, user_id="carl")])
    original = getattr(Journal, step)

    def fail_after_intent(journal, *arguments):
        if journal.get_position_range():
            raise OSError("No space left on device")
        return original(journal, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, step, fail_after_intent)
        assert run_and_capture(capsys, "forget", "carl", "--state", state_path)[0] == 2
    if next_command == "forget":
        assert run_and_capture(capsys, "forget", "carl", "--state", state_path)[0] == 0
    else:
        with StateDirectory(state_path) as directory:
            directory.open_runtime(directory.resolve_settings())
    assert not is_text_stored(state_path, VISITOR) and not is_text_stored(state_path, SESSION)
    assert is_text_stored(state_path, OTHER)


def test_python_forget_and_save_delete_id_from_disk(state_path):
    recommender = Recommender.load(state_path)
    recommender.forget(VISITOR)
    recommender.save(state_path)
    assert not is_text_stored(state_path, VISITOR) and is_text_stored(state_path, OTHER)


def test_ids_are_deleted_from_disk_after_retention(state_path):
    with open_runtime(state_path, retention="3d") as runtime:
        runtime.process_clicks([Click("i0", START + 4 * DAY, name) for name in "ab"])
    assert is_text_stored(state_path, VISITOR)
    with open_runtime(state_path) as runtime:
        runtime.process_clicks([Click("i0", START + 6 * DAY, name) for name in "cd"])
    assert not any(is_text_stored(state_path, text) for text in (VISITOR, SESSION, OTHER))


def test_forget_reports_unknown_visitor_and_unusable_state(state_path, capsys):
    assert "held nothing" in run_and_capture(capsys, "forget", "stranger", "--state", state_path)[1]
    assert "--state DIR" in run_and_capture(capsys, "forget", VISITOR)[2]
    assert "holds no state" in run_and_capture(capsys, "forget", VISITOR, "--state", state_path / "typo")[2]
    with open_runtime(state_path):
        code, _, err = run_and_capture(capsys, "forget", VISITOR, "--state", state_path)
    assert code == 2 and "DELETE /visitors" in err
