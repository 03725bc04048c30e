"""Tests of the separate miner role and its checkpoints."""

from contextlib import closing

from nextclick_miner.miner import Miner
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.events import CatalogEntry
from tests.live.deployment import get_supports, read_stored_supports, wait_until
from tests.live.faults import compute_reference_output


def read_miner_supports(deployment, *directories):
    found = {}
    for path in (
        path
        for directory in directories
        for path in (deployment.directory / directory / "miner").glob("slot-*")
    ):
        with closing(PatternStore(path, read_only=True)) as store:
            slot_supports = get_supports(
                Miner(deployment.settings.window_ms, deployment.settings.min_support, store)
            )
        assert len({attribute for attribute, _ in slot_supports}) == 1 and found.keys().isdisjoint(
            slot_supports
        )
        found |= slot_supports
    return found


def wait_until_mined(deployment, *miners):
    end = deployment.cluster.get_end_offsets(deployment.topics.sessions, [0])[0]

    def get_offsets():
        active_miners = [miner.node.dashboard.miner for miner in miners if miner.status.has_assignment]
        return [
            each.reports.position.offset
            for miner in active_miners
            if miner
            for each in miner.attributes.values()
        ]

    wait_until(
        lambda: (found := get_offsets()) and len(found) == len(miners[0].registry.slots) and min(found) >= end
    )


def test_attributes_move_from_learner_and_between_miners(create_deployment, drift_history):
    entries, sessions, clicks = drift_history
    deployment = create_deployment({"kafka.checkpoint_seconds": 1})
    deployment.send_items(entries)
    learner = deployment.start_learner()
    learner.wait_until_learned(deployment.send_sessions(sessions[:600]))
    learner.stop()

    trainer, one, other = (
        deployment.start_learner(role="trainer"),
        deployment.start_learner("one", "miner"),
        deployment.start_learner("other", "miner"),
    )
    wait_until(
        lambda: all(
            0 < miner.status.sizes.get("attributes", 0) < len(miner.registry.slots) for miner in (one, other)
        )
    )
    deployment.send_sessions(sessions[600:1700])
    wait_until_mined(deployment, one, other)
    # Every port forwards a pattern request to the attribute's miner.
    overview = other.get_json("/dashboard/overview")
    for attribute in overview["attributes"]:
        assert trainer.get_json("/dashboard/patterns", attribute=attribute) == one.get_json(
            "/dashboard/patterns", attribute=attribute
        )
    other.stop()
    deployment.send_sessions(sessions[1700:])
    wait_until_mined(deployment, one)
    trainer.wait_until_learned(len(sessions))
    alerts = [alert["id"] for alert in deployment.read_messages(deployment.topics.drift, 1)]
    wait_until(
        lambda: {alert["id"] for alert in trainer.get_json("/dashboard/overview")["alerts"]} == set(alerts)
    )
    patterns = trainer.node.dashboard.learner.learner.training.patterns
    assert all(len(patterns.get_compact_patterns(attribute).supports) for attribute in overview["attributes"])
    one.stop(), trainer.stop()
    assert len(alerts) == len(set(alerts))
    assert (
        read_miner_supports(deployment, "one")
        == compute_reference_output(deployment.settings, entries, clicks).supports
    )
    assert read_stored_supports(deployment.directory / "state") == {}


def test_learner_shares_mining_with_miner_started_before_catalog(deployment, click_history):
    entries, clicks = click_history
    learner, miner = deployment.start_learner(), deployment.start_learner("other", "miner")
    wait_until(lambda: learner.node.dashboard.miner and learner.registry.slots == {})
    deployment.send_items(entries)
    deployment.send_clicks(clicks)
    deployment.start_worker()
    learner.wait_until_learned(300)
    wait_until(lambda: miner.status.counters.get("mined_sessions", 0) >= 300)
    wait_until(lambda: learner.node.get_statuses()["miner"].counters.get("mined_sessions", 0) >= 300)
    learner.stopping.set(), miner.stop(), learner.stop()
    assert (
        read_miner_supports(deployment, "state", "other")
        == compute_reference_output(deployment.settings, entries, clicks).supports
    )


def test_checkpoint_uploads_only_changes(create_deployment, drift_history):
    entries, sessions, _ = drift_history
    deployment = create_deployment({"kafka.checkpoint_seconds": 0.1})
    deployment.send_items(
        [*entries, *(CatalogEntry(f"filler{n}", entries[0].attributes) for n in range(3000))]
    )
    learner = deployment.start_learner()

    def upload_sessions(part):
        learner.wait_until_learned(part.start + deployment.send_sessions(sessions[part]))
        end = deployment.cluster.get_end_offsets(deployment.topics.sessions, [0])[0]
        wait_until(lambda: learner.registry.checkpoints[0].offset >= end)
        return {message.key() for message in reader.read_to_end()}

    with deployment.open_reader(deployment.topics.checkpoints) as reader:
        first, second = upload_sessions(slice(0, 1500)), upload_sessions(slice(1500, 1510))
    assert b"catalog#0" in first - second and b"file/model#0" in second
