"""`trainer.py [--done] [--slow] [--code N]` works until a signal comes, and saves. Resumed, it finishes."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--done", action="store_true", help="the signal comes as the work is complete")
parser.add_argument("--slow", action="store_true", help="rank 0 takes long to save")
parser.add_argument("--code", type=int, default=0)
options = parser.parse_args()

rank = os.environ.get("RANK") or os.environ["JOB_RANK"]
saved = Path(os.environ["JOB_CHECKPOINT_DIR"], f"saved.{rank}")
if os.environ["JOB_ATTEMPT"] != "1":
    sys.exit(0 if saved.exists() else f"Rank {rank} has no checkpoint.")

heard = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
print(f"rank {rank} is up")
while not heard:
    time.sleep(0.2)
time.sleep(6 if options.slow and rank == "0" else 0.5)
print(f"rank {rank} saves")
saved.write_text(" ".join(heard))
if options.done:
    Path(os.environ["JOB_DONE_FILE"]).touch()
sys.exit(options.code)
