"""A sessionizer in plain Faust, at least once: `faust_sessions.py BOOTSTRAP PREFIX CLICKS_TOPIC`."""

import sys

import faust

GAP_MS = 30 * 60_000

bootstrap, prefix, clicks = sys.argv[1:]
app = faust.App(
    prefix,
    broker=f"kafka://{bootstrap}",
    store="memory://",
    topic_partitions=6,
    web_enabled=False,
    stream_recovery_delay=0,
    stream_buffer_maxsize=32_768,
    broker_max_poll_records=5000,
    broker_check_crcs=False,
    producer_linger=0.02,
    producer_max_batch_size=262_144,
    key_serializer="raw",
)
sessions = app.Table("sessions")
visits = app.topic(f"{prefix}.recommendations")


@app.agent(app.topic(clicks))
async def sessionize(stream):
    async for click in stream:
        visitor = click["visitor_id"]
        session = sessions.get(visitor)
        if session is None or click["timestamp"] - session["end"] > GAP_MS:
            session = {"id": f"{visitor}-{click['timestamp']}", "position": 0, "items": []}
        session["end"], session["position"] = click["timestamp"], session["position"] + 1
        session["items"] = [*session["items"][-199:], click["item_id"]]
        sessions[visitor] = session
        message = {"session_id": session["id"], "position": session["position"], "items": session["items"]}
        await visits.send(key=visitor.encode(), value=message)


faust.Worker(app, loglevel="WARNING").execute_from_commandline()
