"""Fit a line to noisy points by gradient descent, five steps a second. It needs only Python."""

import argparse
import json
import os
import random
import time
from pathlib import Path

BATCH_SIZE = 64
SECONDS_PER_STEP = 0.2


def descend(slope, lr):
    """Return the next slope, and the loss of this one."""
    inputs = [random.uniform(-1, 1) for _ in range(BATCH_SIZE)]
    errors = {x: slope * x - random.gauss(3 * x, 0.1) for x in inputs}
    gradient = sum(2 * error * x for x, error in errors.items()) / BATCH_SIZE
    return slope - lr * gradient, sum(error**2 for error in errors.values()) / BATCH_SIZE


def train(steps, lr):
    random.seed(0)
    slope, is_first_node = 0.0, os.environ["NODE_RANK"] == "0"
    for step in range(1, steps + 1):
        slope, loss = descend(slope, lr)
        if is_first_node:
            print(f"step {step}/{steps}  loss {loss:.4f}", flush=True)
            with Path(os.environ["JOB_METRICS_FILE"]).open("a") as metrics:
                print(json.dumps({"step": step, "loss": loss}), file=metrics)
        time.sleep(SECONDS_PER_STEP)
    if is_first_node:
        Path(os.environ["JOB_RESULT_FILE"]).write_text(json.dumps({"loss": loss, "slope": slope}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=0.03)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    train(options.steps, options.lr)


if __name__ == "__main__":
    main()
