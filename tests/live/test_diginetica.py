import sys
from collections import Counter

import polars as pl

from tests.live.deployment import wait_until

CLICKS = 10_000


def test_default_model_processes_diginetica_clicks(create_deployment, data_directory):
    deployment = create_deployment(
        {"model.name": "hybrid", "kafka.publish_seconds": 5, "kafka.client.session.timeout.ms": 6000}
    )
    clicks = pl.read_parquet(data_directory / "diginetica" / "clicks.parquet", n_rows=CLICKS)
    clicks.write_parquet(deployment.directory / "clicks.parquet")
    system = deployment.start_system()
    replay = [
        sys.executable,
        "-m",
        "nextclick",
        "replay",
        deployment.directory / "clicks.parquet",
        *deployment.options,
    ]
    producer = deployment.spawn_process(
        [*replay, "--items", data_directory / "diginetica" / "items.parquet", "--kafka", deployment.bootstrap]
    )
    assert producer.popen.wait(300) == 0, producer.log

    answers = deployment.read_recommendations(CLICKS, 600)
    position = pl.int_range(1, pl.len() + 1).over("session_id")
    expected = clicks.select(pl.col("session_id", "item_id").cast(str), position.alias("position")).rows()
    assert Counter((each["session_id"], each["item_id"], each["position"]) for each in answers) == Counter(
        expected
    )
    assert all(len(each["items"]) == 20 for each in answers)
    sessions = clicks["session_id"].n_unique()
    wait_until(lambda: system.count_processed_sessions() > 0.9 * sessions, 600)
    assert system.get_metric("nextclick_events_total", kind="shed_sessions") == 0
    assert system.terminate() == 0
