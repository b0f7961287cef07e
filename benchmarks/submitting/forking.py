"""A launcher's side of the benchmark. It uses the standard library alone, as it runs in other environments.

Each order is a line of JSON. It is carried out in a fork, which has the imports and nothing else from before.
"""

import gc
import json
import os
import sys
import time
import traceback
from types import SimpleNamespace

# Jobs pend there, so that none of them competes with the next measurement.
PARTITION = "down"
SBATCH = f"sbatch --partition={PARTITION} --wrap=true"


def serve(submit):
    answers = os.fdopen(int(os.environ["ANSWERS_FD"]), "w", buffering=1)
    # As Airflow's LocalExecutor does before it forks.
    gc.freeze()
    print("ready", file=answers)
    for line in sys.stdin:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                sys.exit("The submit failed.")
        else:
            _carry_out(submit, SimpleNamespace(**json.loads(line)), answers)


def _carry_out(submit, order, answers):
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ["XDG_CACHE_HOME"] = order.cache
        os.chdir(order.repository)
        start = time.perf_counter()
        submit(order)
        print(time.perf_counter() - start, file=answers)
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)
