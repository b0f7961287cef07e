"""`make demo`: run first_job.py with `airflow dags test`, in an Airflow of its own, on this machine."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
TASK_STARTS = "[DAG TEST] starting task_id="
TASK_RETURNS = "Done. Returned value was: "


def environment(directory):
    # The user's own settings could point at a real database.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    connection = {"conn_type": "gpujobs_local", "extra": {"root_dir": str(directory / "jobs")}}
    return inherited | {
        "AIRFLOW_HOME": str(directory / "airflow"),
        "XDG_CACHE_HOME": str(directory / "cache"),
        "AIRFLOW_CONN_TRAINING": json.dumps(connection),
        "AIRFLOW__CORE__DAGS_FOLDER": str(EXAMPLES),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__GPUJOBS__DEPLOYMENT": "demo",
        "AIRFLOW__LOGGING__JSON_LOGS": "True",
        # The job inherits these, and must find the torchrun that `make demo` installed.
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        # `make test` puts that package in the same environment, and PyTorch warns of it in every process.
        "PYTHONWARNINGS": "ignore:The pynvml package is deprecated",
    }


def news(line):
    """What a newcomer should see of one line of Airflow's log, if anything."""
    if not line.startswith('{"'):
        return None
    record = json.loads(line)
    event = record["event"]
    if event.startswith(TASK_STARTS):
        return f"\nTask {event.removeprefix(TASK_STARTS).split()[0]}"
    if event.startswith(TASK_RETURNS):
        return f"  {event.removeprefix(TASK_RETURNS)}"
    if record["level"] in ("error", "critical"):
        causes = [f"{each['exc_type']}: {each['exc_value']}" for each in record.get("exception") or []]
        return f"  {causes[0] if causes else event}"
    is_script = "\n" in event or event.startswith("::")
    return f"  {event}" if record.get("logger", "").startswith("airflow_provider") and not is_script else None


def airflow(directory, log, *arguments):
    with subprocess.Popen(
        [sys.executable, "-m", "airflow", *arguments],
        env=environment(directory),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout:
            log.write(line)
            if text := news(line):
                print(text, flush=True)
    if process.returncode:
        sys.exit(f"\nThe demo failed. Airflow's whole log is in {log.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(".demo"), help="holds all that it writes")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    directory = options.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "airflow.log").open("w", buffering=1) as log:
        print(f"Setting up Airflow in {directory}", flush=True)
        airflow(directory, log, "db", "migrate")
        print("Running dags_examples/first_job.py, with two processes as its two nodes", flush=True)
        conf = json.dumps({"epochs": options.epochs})
        airflow(directory, log, "dags", "test", "first_job", "--conf", conf)
    print(f"\nThe DAG succeeded. Airflow's whole log is in {log.name}")


if __name__ == "__main__":
    main()
