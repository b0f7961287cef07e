"""Configs in both of NeMo-Skills' formats run real jobs, through the command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness.containers import IMAGE

TUNNELLED = """
executor: slurm
ssh_tunnel:
  host: {cluster.host}
  port: {cluster.port}
  user: {cluster.user}
  identity: $KEY
  job_dir: {root}
  pre_command: {images.setup}
connection:
  host_key: {cluster.host_key}
account: research
partition: batch,small
job_name_prefix: "team:"
timeouts:
  batch: 12:00:00
  small: 0:09:00
containers:
  nemo-skills: {images.directory}
mounts:
  - {root}:/data
env_vars:
  - PLAIN=from the profile
required_env_vars:
  - HF_TOKEN
"""
OLD_LOCAL = """
cluster: local
docker_cmd: podman
containers:
  main: dockerfile:images/Dockerfile
"""


def run(directory, config, command, *flags, **env):
    (directory / "cluster_configs").mkdir()
    (directory / "cluster_configs/c.yaml").write_text(config)
    env = {**os.environ, "HOME": str(directory), "NEMO_SKILLS_CONFIG": "cluster_configs/c.yaml", **env}
    argv = [Path(sys.executable).with_name("gpujobs"), "run", "--no-code", "--follow", "--json", *flags]
    done = subprocess.run([*argv, "--cmd", command], cwd=directory, env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    return result, Path(result["run_dir"])


def test_the_current_format_runs_on_slurm_in_its_container(cluster, images, tmp_path):
    root = cluster.new_root_dir()
    config = TUNNELLED.format(cluster=cluster, images=images, root=root)
    command = 'ls /in-image /data/runs >/dev/null && echo "$PLAIN, $HF_TOKEN, ${#HF_TOKEN}"'

    result, run_dir = run(tmp_path, config, command, KEY=str(cluster.key_file), HF_TOKEN="hf_hunter22")

    assert "from the profile, ***, 11" in (run_dir / "job.log").read_text()
    job = cluster.run("scontrol", "show", "job", result["job_id"])
    assert all(fact in job for fact in ("JobName=team:", "Account=research", "TimeLimit=00:09:00"))
    assert not [path for path in run_dir.rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()]


def test_the_old_format_builds_its_dockerfile_and_runs_in_it(podman, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/Dockerfile").write_text(f"FROM {IMAGE}\nCOPY from-context /\n")
    (tmp_path / "from-context").write_text("built in")

    _, run_dir = run(tmp_path, OLD_LOCAL, "cat /from-context", "--container", "main")

    assert "built in" in (run_dir / "job.log").read_text()
