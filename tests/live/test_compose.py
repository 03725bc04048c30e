"""Tests of docker-compose.yml that need no Docker engine."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nextclick_streams.kafka.local import find_free_port
from tests.live.deployment import Deployment, wait_until

ROOT = Path(__file__).parents[2]
TOKEN = secrets.token_hex(16)


@pytest.fixture(scope="module")
def services(require_dependency):
    tool = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    present = shutil.which(tool[0]) and not subprocess.run([*tool, "version"], capture_output=True).returncode
    require_dependency(present, "Docker Compose")
    environment = os.environ | {"NEXTCLICK_TOKEN": TOKEN, "SESSIONS": "200", "SPEED": "10000"}
    command = [*tool, "--profile", "gpu", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))["services"]


def test_ports_are_published_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }


def test_each_worker_has_its_own_port(services):
    workers = [service for service in services.values() if "worker" in (service.get("command") or ())]
    assert sorted(str(port["published"]) for service in workers for port in service["ports"]) == [
        "8001",
        "8002",
    ]
    assert all((service.get("deploy") or {}).get("replicas", 1) == 1 for service in workers)


def test_image_user_is_numeric_and_not_root():
    (user_id,) = re.findall(r"^USER (\d+):\d+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert int(user_id) > 0


def test_gpu_learner_differs_only_in_device(services):
    gpu = services["learner-gpu"]
    index = gpu["command"].index("--device")
    assert gpu["command"][index + 1] == "cuda"
    assert gpu["command"][:index] + gpu["command"][index + 2 :] == services["learner"]["command"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_service_commands_process_all_replayed_clicks(kafka, services, tmp_path):
    def localize_command(arguments, port):
        """Replace the container's addresses and paths in `arguments` with local ones."""
        replacements = {"kafka:19092": kafka.bootstrap, "/state": tmp_path / "state", "0.0.0.0": "127.0.0.1"}
        replacements |= {"python": sys.executable, "nextclick": Path(sys.executable).with_name("nextclick")}
        return [replacements.get(argument) or argument.replace("8000", str(port)) for argument in arguments]

    image_entrypoint = json.loads((ROOT / "Dockerfile").read_text().rpartition("ENTRYPOINT")[2])
    with Deployment(kafka.bootstrap, "nextclick", tmp_path) as deployment:
        started = []
        for name in ["learner", "worker-1", "worker-2", "replay"]:
            service, port = services[name], find_free_port()
            command = localize_command(
                [*(service.get("entrypoint") or image_entrypoint), *service["command"]], port
            )
            started.append(
                (deployment.spawn_process(command, service.get("environment") or {}), service, port)
            )
        *roles, (replay, _, _) = started
        clicks = int(replay.wait_for_log(r"Sent ([\d,]+) clicks")[1].replace(",", ""))
        for process, service, port in roles:
            process.wait_for_log("Running")
            check = localize_command(service["healthcheck"]["test"][1:], port)
            assert subprocess.run(check, env=os.environ | {"no_proxy": "*"}).returncode == 0
            assert process.get_response("/metrics")[0] == 401
        assert len({answer["id"] for answer in deployment.read_recommendations(clicks, 300)}) == clicks
        assert wait_until(lambda: any("Serving hybrid" in process.log for process, _, _ in roles[1:]))
        assert [process.terminate() for process, _, _ in roles] == [0, 0, 0]
