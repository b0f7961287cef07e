"""The first attempt hangs, is restarted, and leaves unfinished. The second finishes."""

import json
import os
import sys
import time
from pathlib import Path

from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

attempt, restarts = int(os.environ["JOB_ATTEMPT"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
monitor = RankMonitorClient()
monitor.init_workload_monitoring()
monitor.send_heartbeat()
if (attempt, restarts) == (1, 0):
    time.sleep(300)
monitor.shutdown_workload_monitoring()
with Path(os.environ["JOB_CHECKPOINT_DIR"], "ran").open("a") as ran:
    print(attempt, restarts, file=ran)
if attempt > 1:
    Path(os.environ["FAULT_TOL_FINISHED_FLAG_FILE"]).touch()
    seen = {"safety_factor": monitor.cfg.safety_factor, "config": sys.argv[1]}
    Path(os.environ["JOB_RESULT_FILE"]).write_text(json.dumps(seen))
