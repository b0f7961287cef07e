"""Parts of Airflow stop, die and hang. These tests share a deployment of their own, and leave it whole."""

import secrets
import time
from contextlib import contextmanager

import pytest

from harness.airflow import WarmAirflow
from harness.jobs import GATED, JobTask
from harness.sandbox import is_alive
from harness.sshd import Sshd
from harness.task import InMemoryTask, backend_for
from harness.waiting import wait_until

pytestmark = pytest.mark.xdist_group("restarts")

# It prints what the test appends to a file.
ECHOING = f'touch "$JOB_CHECKPOINT_DIR/say"; tail -s 0.2 --pid=$$ -fn +1 "$JOB_CHECKPOINT_DIR/say" &{GATED}'
COUNTING_SQUEUE = '#!/bin/sh\necho >> "$0.calls"\nPATH=${PATH#*:} exec squeue "$@"\n'
MAINTENANCE = """
from airflow.sdk import DAG
from airflow_provider import CleanRunsOperator, ReapJobsOperator

with DAG(DAG_ID, default_args={{"conn_id": {conn_id!r}}}):
    reap = ReapJobsOperator(task_id="reap", dry_run="{{{{ dag_run.conf.dry }}}}")
    reap >> CleanRunsOperator(task_id="clean", older_than="1d", dry_run="{{{{ dag_run.conf.dry }}}}")
"""


@pytest.fixture(scope="module")
def airflow():
    with WarmAirflow() as deployment:
        yield deployment
        processes = deployment.sandbox.descendants("*")
    assert not any(map(is_alive, processes))


@contextmanager
def down(airflow, name, end):
    end(name)
    try:
        yield
    finally:
        airflow.start_component(name)


def say(jobs, line):
    for job in jobs:
        with (job.checkpoint_dir / "say").open("a") as file:
            print(line, file=file)


def wait_until_relayed(jobs, line):
    """Until the line is shown and that is on record. A kill between the two would repeat it."""
    for job in jobs:
        job.run.wait_for_log(job.name, line)
        [log] = job.root_dir.glob(f"runs/{job.name}-*/job.log")
        wait_until(lambda job=job, log=log: relayed_bytes(job) == log.stat().st_size, explain=job.run.report)


def relayed_bytes(job):
    return job.run.xcom(job.name, "gpujobs_progress")["progress"]["position"]["offset"]


@pytest.fixture
def squeue(cluster):
    program = cluster.new_root_dir() / "squeue"
    program.write_text(COUNTING_SQUEUE)
    program.chmod(0o755)
    return program


@pytest.fixture
def sshd(cluster, squeue):
    """A login node that no other test uses."""
    with Sshd(env={**cluster.env, "PATH": f"{squeue.parent}:{cluster.env['PATH']}"}) as server:
        yield server


def assert_one_call_a_round(squeue):
    def calls():
        return squeue.with_suffix(".calls").stat().st_size

    began, before = time.monotonic(), calls()
    wait_until(lambda: calls() >= before + 6)
    # A round takes a second or longer, so a slow machine only widens the margin.
    assert calls() - before <= time.monotonic() - began + 2


def job_lines(job):
    return [line for line in job.log().splitlines() if line.startswith(("said ", "attempt 1 "))]


def test_jobs_outlive_their_triggerers_with_whole_logs_and_one_login(airflow, cluster, sshd, squeue):
    cases = {f"job{index}_": {"command": ECHOING} for index in range(4)}
    cases["job0_"]["pool"] = pool = airflow.add_pool(secrets.token_hex(4))
    early, *others = jobs = list(JobTask.trigger_many(airflow, sshd.connection(), cases).values())
    wait_until_relayed(jobs, "attempt 1 is up")

    with down(airflow, "triggerer", airflow.stop_component):
        say(jobs, "said while stopped")
        logins = sshd.logins()
    wait_until_relayed(jobs, "said while stopped")
    assert_one_call_a_round(squeue)
    assert sshd.logins() == logins + 1

    with down(airflow, "triggerer", airflow.kill_component):
        say(jobs, "said while dead")
    wait_until_relayed(jobs, "said while dead")

    with airflow.frozen_component("triggerer"):
        say(jobs, "said while frozen")
        airflow.start_component("triggerer_2")
        wait_until_relayed(jobs, "said while frozen")
        # The triggerer that wakes finds this task scheduled, as it would after a clear.
        airflow.resize_pool(pool, 0)
        early.let_go()
        early.wait_for("scheduled")
    early.run.wait_for_log(early.name, "invoking on_kill")
    # Airflow 3.3 also calls on_kill for a trigger that has only moved.
    for job in others:
        job.run.wait_for_log(job.name, "invoking on_kill" if airflow.is_3_3 else "without on_kill")
    say(others, "said after the move")
    wait_until_relayed(others, "said after the move")
    said = ["attempt 1 is up", "said while stopped", "said while dead", "said while frozen"]
    assert [job_lines(job) for job in others] == [[*said, "said after the move"]] * len(others)

    # The triggers return to a triggerer that had them. It empties their log files, and repeats from there.
    airflow.stop_component("triggerer_2")
    airflow.resize_pool(pool, 1)
    for job in others:
        job.let_go()

    early.run.wait("success")
    assert not list(early.root_dir.glob("runs/*/state/cancelled"))
    assert job_lines(early) == [*said, "attempt 1 is through"]
    for job in others:
        assert set(job_lines(job)) == {*said, "said after the move", "attempt 1 is through"}
    for job in jobs:
        job.slurm_states(cluster, ["COMPLETED"])


def test_a_job_outlives_the_scheduler_and_its_workers(airflow, cluster):
    job = JobTask.trigger(airflow, cluster.connection(), deferrable=False)
    job.wait_until_up()

    with down(airflow, "scheduler", airflow.kill_component):
        job.slurm_states(cluster, ["RUNNING"])

    job.run.wait_for_log(job.name, "Adopting job")
    job.let_go()
    job.run.wait("success")
    job.slurm_states(cluster, ["COMPLETED"])


@pytest.mark.full
def test_the_reaper_cancels_only_abandoned_jobs_and_the_clean_up_removes_their_runs(airflow, cluster):
    connection = cluster.connection()
    cases = {
        "cleared": {},
        "killed": {"deferrable": False},
        "live": {},
        "detached": {"wait_for_completion": False},
    }
    jobs = JobTask.trigger_many(airflow, connection, cases)
    jobs["deleted"] = JobTask.trigger(airflow, connection)
    stranger = InMemoryTask(backend_for(connection), deployment="another")
    stranger.start(GATED)
    conn_id = airflow.add_connection(secrets.token_hex(4), connection)
    maintenance = airflow.add_dag(MAINTENANCE.format(conn_id=conn_id))
    abandoned, run = [jobs[name] for name in ("cleared", "killed", "deleted")], jobs["live"].run
    for job in (*abandoned, jobs["live"]):
        job.wait_until_up()
    jobs["detached"].wait_for("success")

    def maintain(dry):
        maintenance_run = airflow.trigger(maintenance, {"dry": dry})
        maintenance_run.wait("success")
        reaped = {each["task_id"] for each in maintenance_run.xcom("reap") or ()}
        return reaped, maintenance_run.xcom("clean")["runs"]

    with down(airflow, "triggerer", airflow.stop_component):
        run.use_up_tries(jobs["killed"].name)
        run.kill_task(jobs["killed"].name)
        jobs["killed"].wait_for("failed")
        airflow.pause(run.dag_id)
        run.clear(jobs["cleared"].name)
        jobs["deleted"].run.delete()

        assert maintain(dry=True) == ({job.name for job in abandoned}, 0)
        for job in jobs.values():
            assert [each.state for each in cluster.queue(job.name)] == ["RUNNING"]
        assert maintain(dry=False) == ({job.name for job in abandoned}, 0)
        for job in abandoned:
            job.slurm_states(cluster, ["CANCELLED"])

    root_dir = jobs["live"].root_dir
    maintain(dry=False)
    cluster.run("find", root_dir / "runs", "-type", "f", "-exec", "touch", "-d", "2 days ago", "{}", "+")
    assert maintain(dry=False) == (set(), len(abandoned))

    spared = [jobs["live"].name, jobs["detached"].name, stranger.task_id]
    assert sorted(path.name.partition("-")[0] for path in root_dir.glob("runs/*")) == sorted(spared)
    assert [job.starts for job in abandoned] == [[1]] * 3
    for name in spared:
        [queued] = cluster.queue(name)
        assert queued.state == "RUNNING"
        cluster.run("scancel", queued.id)
