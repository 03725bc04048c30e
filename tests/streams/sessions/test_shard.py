from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick_streams.errors import UserError
from nextclick_streams.events import Click
from nextclick_streams.sessions import shard as records
from nextclick_streams.sessions.shard import PartitionPosition, Shard, ShardResult, ShardStep
from nextclick_streams.sessions.watermark import REORDER_SECONDS, Watermark

GAP = 100


def apply_and_store_step(shard, step, topic):
    """Apply `step`, and store its chunks in `topic` with log-compaction semantics."""
    shard.apply_step(step, ShardResult())
    for index, chunk in shard.encode_step(step).items():
        if chunk is None:
            del topic[index]
        else:
            topic[index] = chunk


def build_click_step(visitor, time):
    return ShardStep([Click("a\nb", time, visitor)], [time], positions={0: PartitionPosition(time + 1, time)})


steps = st.one_of(
    st.builds(build_click_step, st.sampled_from(["ann", "bob"]), st.integers(0, 9 * GAP)),
    st.builds(lambda time: ShardStep(close_at=time), st.integers(0, 9 * GAP)),
    st.just(ShardStep(forget=["ann"], forget_offset=1)),
)


@given(st.lists(st.tuples(steps, st.booleans()), min_size=1, max_size=30))
def test_changelog_restores_shard_across_restarts(history):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CHUNK_BYTES", 90)
        patch.setattr(records, "MIN_STEP_BYTES", 400)
        reference, shard, topic = Shard(GAP, 5 * GAP), Shard(GAP, 5 * GAP), {}
        for step, restart in history:
            reference.apply_step(step, ShardResult())
            apply_and_store_step(shard, step, topic)
            if restart:
                shard = Shard(GAP, 5 * GAP)
                shard.load_chunks(topic)
        assert shard.encode_snapshot() == reference.encode_snapshot()


def test_changelog_size_is_bounded(monkeypatch):
    monkeypatch.setattr(records, "MIN_STEP_BYTES", 1000)
    shard, topic, sizes = Shard(GAP, GAP), {}, []
    for time in range(0, 500 * GAP, GAP // 2):
        apply_and_store_step(shard, build_click_step(f"v{time}", time), topic)
        apply_and_store_step(shard, ShardStep(close_at=time), topic)
        sizes.append(sum(map(len, topic.values())))
    assert max(sizes[500:]) < 1.2 * max(sizes[:100])


def test_visitor_deletion_removes_id_from_changelog():
    shard, topic = Shard(GAP, GAP), {}
    for time in range(5):
        apply_and_store_step(shard, build_click_step("ann-77", time), topic)
    apply_and_store_step(shard, ShardStep(forget=["ann-77"]), topic)
    assert b"ann-77" not in b"".join(topic.values())


def test_restore_replays_steps_with_original_gap():
    shard, topic = Shard(GAP, GAP), {}
    for time in (0, 50, 100):
        apply_and_store_step(shard, build_click_step("ann", time), topic)
    shorter = Shard(10, GAP)
    shorter.load_chunks(topic)
    assert (shorter.sessionizer.get_context("ann").items, shorter.sessionizer.gap_ms) == (("a\nb",) * 3, 10)


def test_newer_format_is_rejected():
    with pytest.raises(UserError, match="Upgrade"):
        Shard(GAP, GAP).load_chunks({0: b'{"format":99}\n'})


def test_watermark_waits_for_skewed_partitions():
    watermark = Watermark(gap_ms=60_000, latest_time=0, now=0)
    assert watermark.update_watermark([], True, 10) == 0
    assert watermark.update_watermark([500, 9000], True, 11) == 0
    assert watermark.update_watermark([700], True, 12) == 0
    assert watermark.update_watermark([], True, 12 + REORDER_SECONDS) == 700
    assert watermark.update_watermark([], True, 13 + REORDER_SECONDS) == 9000


def test_watermark_uses_wall_clock_only_after_idle_gap_when_caught_up():
    watermark = Watermark(gap_ms=60_000, latest_time=1000, now=0)
    assert watermark.update_watermark([], False, 7200) is None
    assert watermark.update_watermark([], True, 7259) == 1000
    assert watermark.update_watermark([], True, 7261) == 62_000


def test_future_click_does_not_advance_stream_time_or_watermark():
    watermark, ahead = Watermark(gap_ms=60_000, latest_time=0, now=0), 10**10
    clicks = [("ann", 10), ("bob", 20), ("eve", ahead), ("ann", 30), ("bob", 40)]
    times = [watermark.observe_click(visitor, time, 0) for visitor, time in clicks]
    assert times == [0, 10, 20, 30, 30]
    watermark.update_watermark(times, True, 10)
    assert watermark.update_watermark([], True, 20) == 30


def test_large_shard_shares_one_snapshot_among_deletions(monkeypatch):
    monkeypatch.setattr(records, "MIN_STEP_BYTES", 1000)
    shard, topic = Shard(GAP, GAP), {}
    clicks = [Click("a", 0, f"<v{n}>") for n in range(200)]
    apply_and_store_step(shard, ShardStep(clicks, [0] * 200), topic)
    for n in range(20):
        apply_and_store_step(shard, ShardStep(forget=[f"<v{n}>"]), topic)
    assert len(topic) == 21 and max(len(topic[index]) for index in range(1, 21)) < 50
    assert not shard.is_erasure_due

    # The snapshot is due after the delay, and at once after a restart.
    restored = Shard(GAP, GAP)
    restored.load_chunks(topic)
    assert restored.is_erasure_due and not restored.sessionizer.has_visitor("<v0>")
    later = records.time.monotonic() + records.DELETION_SNAPSHOT_SECONDS
    monkeypatch.setattr(records, "time", SimpleNamespace(monotonic=lambda: later))
    assert shard.is_erasure_due
    apply_and_store_step(shard, ShardStep(), topic)
    assert b"<v0>" not in topic[0] and len(topic) == 1 and not shard.is_erasure_due


def test_replies_identify_clicks_by_index():
    click, result = Click("a", 0, "ann", event_id="e1"), ShardResult()
    clicks = [click, click, Click("a", 0, "bob"), Click("a", 0, "ann")]
    Shard(GAP, GAP).apply_step(ShardStep(clicks, [0] * 4), result, ["first", "duplicate", "", "last"])
    assert result.replies == [("first", 0), ("duplicate", None), ("last", 2)]
