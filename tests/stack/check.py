"""Use the stack as a newcomer would. run.sh builds it, and gives it an engine and a network of its own."""

import json
import subprocess
import time

from harness.airflow_api import AirflowApi
from harness.waiting import wait_until

PASSWORD_FILE = "/keys/airflow/admin-password"
STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - STARTED:4.0f} s  {text}", flush=True)


def output(*words):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True, timeout=900).stdout.strip()


def compose(*words):
    return output("docker-compose", "--progress=quiet", *words)


def start():
    compose("up", "--wait")
    password = compose("exec", "-T", "api-server", "cat", PASSWORD_FILE)
    api = AirflowApi("http://127.0.0.1:8080")
    api.log_in("admin", password)
    say("The stack is healthy, and admin is logged in")
    return api, password


def check_ports():
    containers = json.loads(output("podman", "ps", "--format=json"))
    ports = [(port["host_ip"], port["host_port"]) for each in containers for port in each["Ports"] or []]
    assert ports == [("127.0.0.1", 8080)], ports
    say("Only 127.0.0.1:8080 is published")


def check_secrets(api, password):
    extra = json.loads(api("GET", "/connections/training")["extra"])
    assert extra["host_key"].startswith("ssh-ed25519 "), extra
    assert password not in compose("logs")
    readable = compose("exec", "-T", "--user=ada", "slurm", "find", "/keys", "-maxdepth", "1", "-readable")
    assert sorted(readable.split()) == ["/keys"], readable
    say("The host key is pinned, the password is not logged, and jobs can read no key")


def check_examples(api):
    files = compose("exec", "-T", "dag-processor", "sh", "-c", "cd /opt/dags && grep -l airflow.sdk *.py")

    def unparsed():
        errors = api("GET", "/importErrors")["import_errors"]
        assert not errors, errors
        return set(files.split()) - {dag["relative_fileloc"] for dag in api("GET", "/dags")["dags"]}

    wait_until(lambda: not unparsed(), 300, interval=2, explain=lambda: f"not loaded: {unparsed()}")
    say(f"No import errors in {', '.join(files.split())}")


def run_dag(api, dag_id, **conf):
    api("PATCH", f"/dags/{dag_id}", {"is_paused": False}, update_mask="is_paused")
    runs = f"/dags/{dag_id}/dagRuns"
    path = f"{runs}/{api('POST', runs, {'logical_date': None, 'conf': conf})['dag_run_id']}"

    def logs():
        return compose("exec", "-T", "scheduler", "sh", "-c", f"tail -n 60 logs/dag_id={dag_id}/*/*/*.log")

    wait_until(lambda: api("GET", path)["end_date"], 600, interval=2, explain=logs)
    assert api("GET", path)["state"] == "success", logs()
    say(f"{dag_id} succeeded")
    return path


def check_first_job(api, path):
    log = json.dumps(api("GET", f"{path}/taskInstances/train/logs/1", full_content=True))
    assert "epoch 2/2" in log, log
    jobs = compose("exec", "-T", "slurm", "squeue", "--states=all", "--noheader", "--format=%u %D %T")
    assert "ada 2 COMPLETED" in jobs, jobs


def main():
    api, password = start()
    check_ports()
    check_secrets(api, password)
    check_examples(api)
    first = run_dag(api, "first_job", epochs=2)
    check_first_job(api, first)

    compose("down")
    api, password_after = start()
    assert password_after == password
    assert "epoch 2/2" in json.dumps(api("GET", f"{first}/taskInstances/train/logs/1", full_content=True))
    say("The password, the run and its log survived down and up")
    run_dag(api, "group")


if __name__ == "__main__":
    main()
