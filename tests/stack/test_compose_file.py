"""What can be told of docker-compose.yml without running it. `make stack-test` runs it."""

import re
import subprocess
from pathlib import Path

import yaml

from harness.machine import require

ROOT = Path(__file__).parents[2]
SECRET = re.compile(r"password|secret|token|fernet|_key\b|://[^/\s]*@", re.IGNORECASE)


def test_the_stack_is_whole_on_loopback_and_holds_no_secret():
    text = (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(text)["services"]

    airflow = {"api-server", "scheduler", "dag-processor", "triggerer"}
    assert set(services) == {*airflow, "postgres", "slurm", "keys", "setup"}
    assert len({service["image"] for service in services.values()}) == 1
    assert "BASE_IMAGE" in services["keys"]["build"]["args"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports
    assert all(port.startswith("127.0.0.1:") for port in ports)
    assert not any({"network_mode", "privileged"} & set(service) for service in services.values())
    assert not SECRET.search(text)


def test_the_scripts_pass_shellcheck():
    require("Checking scripts", "shellcheck")
    scripts = [path for path in ROOT.glob("stack/bin/*") if path.read_text().startswith("#!/bin/bash")]
    subprocess.run(["shellcheck", *scripts, ROOT / "tests/stack/run.sh"], check=True)
