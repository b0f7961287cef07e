"""Bring a `Task` to a point, and see how it ends."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_provider import JobFailed
from harness.jobs import GATED
from harness.waiting import wait_until


def failure(task, command=GATED, **arguments):
    with pytest.raises(JobFailed) as caught:
        task.run(command, **arguments)
    return caught.value


def start_running(task, command=GATED, **arguments):
    """For a command that says when it is up. Returns the watch."""
    watch = task.start(command, **arguments)
    wait_for_output(task, " is up")
    return watch


def wait_for_output(task, text, seconds=120):
    wait_until(lambda: text in task.job_log, seconds, explain=lambda: f"{task.status}\n{task.job_log}")


def checkpoint_file(task, name):
    return Path(task.load_state().info.checkpoint_dir, name)


def let_go(task, exit_code=0):
    draft = checkpoint_file(task, "draft")
    draft.write_text(str(exit_code))
    draft.rename(draft.with_name("go"))


def side_by_side(cases):
    """Run named checks that mostly wait, and report all that fail."""
    with ThreadPoolExecutor(len(cases)) as pool:
        futures = {name: pool.submit(case) for name, case in cases.items()}
    errors = {name: future.exception() for name, future in futures.items() if future.exception()}
    for name, error in errors.items():
        error.add_note(f"In the case: {name}")
    if errors:
        raise BaseExceptionGroup(f"Failed: {', '.join(errors)}", list(errors.values()))
