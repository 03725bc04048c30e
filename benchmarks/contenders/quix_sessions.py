"""A sessionizer in Quix Streams, exactly once: `quix_sessions.py BOOTSTRAP PREFIX CLICKS_TOPIC`."""

import sys
import tempfile

from quixstreams import Application

GAP_MS = 30 * 60_000


def update_session(click, state):
    session = state.get("session")
    if session is None or click["timestamp"] - session["end"] > GAP_MS:
        session = {"id": f"{click['visitor_id']}-{click['timestamp']}", "position": 0, "items": []}
    session["end"], session["position"] = click["timestamp"], session["position"] + 1
    session["items"] = [*session["items"][-199:], click["item_id"]]
    state.set("session", session)
    return {"session_id": session["id"], "position": session["position"], "items": session["items"]}


bootstrap, prefix, clicks = sys.argv[1:]
app = Application(
    bootstrap,
    consumer_group=prefix,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=1.0,
    state_dir=tempfile.mkdtemp(dir="."),
    consumer_extra_config={"fetch.queue.backoff.ms": 10},
    loglevel="WARNING",
)
app.dataframe(app.topic(clicks)).apply(update_session, stateful=True).to_topic(
    app.topic(f"{prefix}.recommendations")
)
app.run()
