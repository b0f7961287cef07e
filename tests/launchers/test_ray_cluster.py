"""Real Ray."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from launching import PROGRAMS, on

from airflow_provider import RayCluster, job_var
from harness.endings import checkpoint_file, failure, let_go, wait_for_output
from harness.task import InMemoryTask
from harness.waiting import wait_until

pytestmark = pytest.mark.usefixtures("loopback_only")

# Ray starts many Python programs, which can take over two minutes beside other work on two cores.
RAY_START_SECONDS = 300


@pytest.fixture
def job(with_programs):
    return {
        "code": PROGRAMS,
        "launcher": RayCluster(),
        "setup": with_programs,
        "gpus_per_node": 1,
        "cpus_per_task": 1,
        "memory": "1G",
        # With statistics off, Ray still reports that, and without this file it asks which cloud it is on.
        "configs": {"ray_bootstrap_config.yaml": "max_workers: 0"},
        "env": {"HOME": job_var("JOB_CONFIG_DIR"), "RAY_USAGE_STATS_REPORT_URL": "off"},
    }


def ray_processes():
    """Those in this test's network."""
    ours = Path("/proc/thread-self/ns/net").stat().st_ino
    found = []
    for process in psutil.process_iter(["cmdline"]):
        line = " ".join(process.info["cmdline"] or ())
        try:
            is_ours = Path(f"/proc/{process.pid}/ns/net").stat().st_ino == ours
        except OSError:
            continue
        if is_ours and process.pid != os.getpid() and ("ray::" in line or "/ray" in line):
            found.append(line)
    return found


@on("slurm")
@pytest.mark.full
def test_two_clusters_share_a_node_and_each_ends_alone(backend, job):
    wide, narrow = InMemoryTask(backend), InMemoryTask(backend)
    on_two = {**job, "nodes": 2, "sbatch": {"nodelist": "n1,n2"}}
    on_one = {**job, "sbatch": {"nodelist": "n1"}}
    wide.start("python driver.py 0", **on_two)
    narrow.start(["python", "driver.py", "3"], **on_one)
    for task in (wide, narrow):
        wait_until(
            lambda task=task: "The driver is up" in task.job_log or not task.status.state.is_live,
            RAY_START_SECONDS,
            interval=0.5,
        )
        assert task.status.state.is_live, task.job_log

    let_go(narrow)
    failed = failure(narrow, ["python", "driver.py", "3"], **on_one)
    let_go(wide)
    result = wide.run("python driver.py 0", **on_two)

    assert (failed.result["state"], failed.result["exit_code"]) == ("failed", 3)
    assert result["result"] == {"nodes": [0, 1], "cpus": 2, "gpus": 2, "megabytes": 2 * 1024}
    assert wide.job_log.count("The driver is up") == 1
    wait_until(lambda: not ray_processes(), explain=lambda: "\n".join(ray_processes()))


@pytest.mark.full
@on("lepton")
def test_a_member_on_a_cloud_has_a_cluster_of_its_pods(backend, job):
    command = 'touch "$JOB_CHECKPOINT_DIR/go" && python driver.py 0'
    code = job.pop("code")

    result = InMemoryTask(backend).run({"rl": {**job, "command": command, "nodes": 2}}, code=code)

    assert result["members"]["rl"]["result"]["nodes"] == [0, 1]


@on("local")
def test_a_signal_reaches_the_driver_and_spares_ray(backend, job):
    task = InMemoryTask(backend)
    # Unlike the other tests' Ray, this one has Ray Client.
    arguments = {
        **job,
        "setup": f'PATH={Path(sys.executable).parent}:$PATH; echo $PPID >"$JOB_CHECKPOINT_DIR/supervisor"',
    }
    task.start(["python", "driver.py", "0"], **arguments)
    wait_for_output(task, "The driver is up", RAY_START_SECONDS)

    psutil.Process(int(checkpoint_file(task, "supervisor").read_text())).terminate()

    failed = failure(task, ["python", "driver.py", "0"], **arguments)
    assert failed.result["state"] == "cancelled", failed
    assert Path(failed.result["run_dir"], "result.json").read_text().startswith('{"nodes": [0]')
    assert not checkpoint_file(task, "go").exists()
    assert not ray_processes()


@on("local")
def test_a_head_that_cannot_start_says_why(backend, job):
    launcher = RayCluster(head_args=["--no-such-option"])

    failed = failure(InMemoryTask(backend), "true", **{**job, "launcher": launcher})

    assert "--no-such-option" in str(failed)
    assert "Ray's head did not start." in str(failed)


@pytest.mark.full
@on("local")
def test_a_start_that_outlasts_rays_own_time_limit_is_repeated(backend, job):
    task = InMemoryTask(backend)
    task.start("true", **job)

    wait_until(lambda: find_process(task, is_raylet), RAY_START_SECONDS, interval=0.005).suspend()

    assert task.run("true", **job)["state"] == "succeeded"
    assert "Ray was too slow to start on node 0, and starts again." in task.job_log


@pytest.mark.full
@on("local")
def test_the_cluster_starts_although_its_agent_is_slow(backend, job):
    task = InMemoryTask(backend)
    task.start("true", **job)

    stopped = wait_until(lambda: find_process(task, is_agent), 240, interval=0.05)
    stopped.suspend()
    wait_for_output(task, "Ray is up", RAY_START_SECONDS)

    assert "too slow" not in task.job_log
    task.run("true", **job)


def find_process(task, matches):
    for process in psutil.Process(int(task.job.job_id)).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if matches(process):
                return process
    return None


def is_agent(process):
    return any(word.endswith("dashboard/agent.py") for word in process.cmdline())


def is_raylet(process):
    return process.name() == "raylet"
