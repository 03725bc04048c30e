import json

from nextclick_streams.kafka.topics import create_topics
from tests.app.click_files import START, run_cli


def test_validate_reads_tracker_and_catalog_topics(kafka, deployment, capsys):
    create_topics(deployment.cluster, deployment.settings.retention_ms, only_inputs=True)
    prefix, producer = deployment.settings.kafka.prefix, deployment.cluster.create_producer()
    for number, name in enumerate(["Product Viewed", "Product Added", "Signed Up"]):
        event = {
            "anonymousId": "v",
            "event": name,
            "timestamp": START + number,
            "properties": {"product_id": number},
        }
        producer.produce(f"{prefix}.clicks", json.dumps(event), partition=2 - number)
    producer.produce(f"{prefix}.clicks", b"{broken", partition=0)
    producer.produce(
        f"{prefix}.catalog", json.dumps({"op": "c", "after": {"id": 1, "brand": "acme"}}), key="1"
    )
    assert producer.flush(30) == 0

    options = ["--kafka", kafka.bootstrap, "--set", f"kafka.prefix={prefix}"]
    assert run_cli("validate", *options, "--format", "segment", "--json") == 0
    findings = json.loads(capsys.readouterr().out)
    assert (findings["traffic"]["types"], findings["traffic"]["sessions"]) == ({"view": 1, "cart": 1}, 1)
    assert (findings["clicks"]["skipped"], findings["coverage"]) == (1, 0.5)
    assert findings["clicks"]["rejects"]["not JSON"]["examples"][0]["place"] == f"{prefix}.clicks[0]@1"

    assert run_cli("validate", *options, "--topic", "absent") == 2
    assert "does not exist" in capsys.readouterr().err
