"""What importing the operators adds to a DAG file.

Each round is a new Python with compiled bytecode. It imports DAG, BaseOperator, dag and task from
airflow.sdk, which loads its names on demand, and then times the provider's import by the wall clock.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

from watching.tables import print_targets

HEAVY = ("paramiko", "requests", "leptonai")
TARGET_MS = 50
IMPORTS = {
    "One operator": "SlurmJobOperator, GitCode, Torchrun",
    "All job operators": (
        "SlurmJobOperator, DGXCloudJobOperator, LeptonJobOperator, LocalJobOperator, JobOperator, "
        "GitCode, Torchrun"
    ),
}
DAG_FILE = """
import json, sys, time
from airflow.sdk import DAG, BaseOperator, dag, task
before, start = set(sys.modules), time.perf_counter()
from airflow_provider import {names}
print(json.dumps([1000 * (time.perf_counter() - start), sorted(set(sys.modules) - before)]))
"""


def one_round(names, home):
    env = {"AIRFLOW_HOME": home, "PATH": os.environ["PATH"]}
    output = subprocess.check_output([sys.executable, "-c", DAG_FILE.format(names=names)], env=env)
    milliseconds, modules = json.loads(output.splitlines()[-1])
    if "airflow_provider.operators.slurm" not in modules:
        raise SystemExit("The operator was imported before the clock started.")
    return milliseconds, modules


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print(f"Medians of {rounds} rounds\n")
    rows = []
    with tempfile.TemporaryDirectory() as home:
        for label, names in IMPORTS.items():
            # This round also writes the bytecode.
            heavy = ", ".join(name for name in one_round(names, home)[1] if name in HEAVY)
            times = sorted(one_round(names, home)[0] for _ in range(rounds))
            middle = statistics.median(times)
            measured = f"{middle:.0f} ({times[0]:.0f} to {times[-1]:.0f})"
            rows.append((f"{label}, ms", measured, f"at most {TARGET_MS}", middle <= TARGET_MS))
            rows.append((f"{label}, loads {' or '.join(HEAVY)}", heavy or "none", "none", not heavy))
    print_targets(rows)


if __name__ == "__main__":
    main()
