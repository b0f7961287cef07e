"""Real Ray."""

import os
import sys
from pathlib import Path

import psutil
import pytest
from launching import PROGRAMS, on

from airflow_provider import RayCluster, job_var
from harness.endings import checkpoint_file, failure, let_go
from harness.host import Task
from harness.waiting import wait_until

pytestmark = pytest.mark.usefixtures("loopback_only")

# Ray gives a node 30 seconds to start, whatever else runs. As root, a job can ask for more of the CPU.
MORE_CPU = "{ echo -10 >/proc/self/autogroup; } 2>/dev/null || :"


@pytest.fixture
def job(with_programs):
    return {
        "code": PROGRAMS,
        "launcher": RayCluster(),
        "setup": f"{MORE_CPU}\n{with_programs}",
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
def test_two_clusters_share_a_node_and_each_ends_alone(backend, job):
    wide, narrow = Task(backend), Task(backend)
    on_two = {**job, "nodes": 2, "sbatch": {"nodelist": "n1,n2"}}
    on_one = {**job, "sbatch": {"nodelist": "n1"}}
    wide.start("python driver.py 0", **on_two)
    narrow.start(["python", "driver.py", "3"], **on_one)
    for task in (wide, narrow):
        wait_until(
            lambda task=task: "The driver is up" in task.job_log or not task.status.state.is_live,
            120,
            interval=0.5,
        )
        assert task.status.state.is_live, task.job_log

    let_go(narrow)
    failed = failure(narrow, ["python", "driver.py", "3"], **on_one)
    let_go(wide)
    result = wide.run("python driver.py 0", **on_two)

    assert (failed.result["state"], failed.result["exit_code"]) == ("failed", 3)
    assert result["result"] == {"nodes": [0, 1], "cpus": 2, "gpus": 2}
    assert wide.job_log.count("The driver is up") == 1
    wait_until(lambda: not ray_processes(), explain=lambda: "\n".join(ray_processes()))


@on("lepton")
def test_a_member_on_a_cloud_has_a_cluster_of_its_pods(backend, job):
    command = 'touch "$JOB_CHECKPOINT_DIR/go" && python driver.py 0'
    code = job.pop("code")

    result = Task(backend).run({"rl": {**job, "command": command, "nodes": 2}}, code=code)

    assert result["members"]["rl"]["result"]["nodes"] == [0, 1]


@on("local")
def test_the_stop_signal_reaches_the_driver_and_spares_ray(backend, job):
    task = Task(backend)
    # Unlike the other tests' Ray, this one has Ray Client.
    # The signal is due at once, so its timer is held until the driver is up.
    held = {
        **job,
        "setup": f"{MORE_CPU}\nPATH={Path(sys.executable).parent}:$PATH",
        "time_limit": "1h",
        "stop_grace": "3595s",
    }
    held["host_setup"] = """
        date() {
            until grep -q "The driver is up" "$JOB_RUN_DIR/job.log"; do sleep 0.2; done
            command date "$@"
        }
        export -f date
    """

    failed = failure(task, ["python", "driver.py", "0"], **held)

    assert failed.result["state"] == "timed_out", failed
    assert Path(failed.result["run_dir"], "result.json").read_text().startswith('{"nodes": [0]')
    assert not checkpoint_file(task, "go").exists()
    assert not ray_processes()


@on("local")
def test_a_head_that_cannot_start_says_why(backend, job):
    launcher = RayCluster(head_args=["--no-such-option"])

    failed = failure(Task(backend), "true", **{**job, "launcher": launcher})

    assert "--no-such-option" in str(failed)
    assert "Ray's head did not start." in str(failed)
