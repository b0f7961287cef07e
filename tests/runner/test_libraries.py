"""Single functions of the shell libraries, and the libraries as text."""

import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from libraries import PACKAGE_DIR, call, start_task

from airflow_provider.job.spec import build_spec
from airflow_provider.runner import shell_text
from airflow_provider.runner.render import task_script
from airflow_provider.runner.shell_text import assignments, join_libraries
from harness.waiting import wait_until

LIBRARIES = sorted(PACKAGE_DIR.rglob("*.sh"))
JOB_SCRIPTS = [
    "backends/slurm/job",
    "backends/slurm/script",
    "backends/slurm/group",
    "backends/slurm/member",
    "backends/slurm/login_job",
    "backends/local/job",
    "backends/local/group",
    "backends/cloud/job",
    "backends/cloud/group",
    "backends/cloud/element",
]
TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=20)


def test_every_library_passes_shellcheck_with_its_checks_on(tmp_path):
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed.")
    names = [path.relative_to(PACKAGE_DIR).as_posix() for path in LIBRARIES]
    joined = {name: join_libraries([name]) for name in names}
    # A library is checked inside the scripts that hold it, which is also how it runs.
    tops = [
        name
        for name in names
        if not any(joined[name][-300:] in joined[other] for other in names if other != name)
    ]
    for name in tops:
        first_line = (
            "" if joined[name].startswith(("#!", "# shellcheck shell=")) else "# shellcheck shell=bash\n"
        )
        (tmp_path / name.replace("/", "_")).write_text(first_line + joined[name])

    checked = subprocess.run(["shellcheck", *tmp_path.iterdir()], capture_output=True, text=True, check=False)

    assert {"runner/task.sh", "backends/slurm/group.sh", "backends/cloud/job.sh"} <= set(tops)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("name", [*JOB_SCRIPTS, "runner/task", "runner/supervised_member"])
def test_no_script_defines_a_function_twice_or_switches_a_check_off_for_a_whole_file(name):
    text = join_libraries([f"{name}.sh"])
    functions = re.findall(r"^\s*(\w+)\(\) [{(]", text, re.MULTILINE)

    assert sorted(functions) == sorted(set(functions))
    assert not re.search(r"^# shellcheck.*disable", text, re.MULTILINE)


def test_a_compiled_template_holds_no_library_that_an_upgrade_may_change(monkeypatch):
    spec = build_spec({"command": "true"})
    task_script(spec)

    monkeypatch.setattr(shell_text, "_read", lambda name: f"# The new {name}\n")

    assert "# The new runner/task.sh" in task_script(spec)


@given(TEXT, st.lists(TEXT, max_size=3))
def test_a_setting_arrives_as_text(text, items):
    settings = assignments({"one": text, "list": items, "table": {"a-b": text}})
    script = f"""{settings}printf '%s\\0' "$SPEC_ONE" "${{SPEC_TABLE[a-b]}}" "${{SPEC_LIST[@]}}" """

    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout

    assert printed.decode().split("\0")[:-1] == [text, text, *items]


def test_a_process_that_has_taken_a_helpers_id_is_not_killed():
    script = """sleep 300 & ours=$!; sleep 300 & other=$!
        add_helper $ours; helpers[other]=1; kill_helpers
        wait $ours; echo $?; kill $other; wait $other; echo $?"""

    assert call("runner/supervisor.sh", script).stdout.split() == [b"137", b"143"]


def test_a_port_is_taken_until_its_holder_ends_and_needs_no_file():
    reserve = 'bash -c \'source "$0"; reserve_port 4321; echo $port\' "$0"'

    done = call("runner/basics.sh", f"reserve_port 4321; echo $port; {reserve}; drop_port_marks; {reserve}")

    first, meanwhile, afterwards = done.stdout.split()
    assert first == afterwards != meanwhile


@pytest.mark.parametrize(
    ("nodes", "fewest"),
    [
        (["GRES=gpu:8(IDX:0-7)"], 8),
        (["GRES=gpu:a100:2(IDX:0-1),gpu:v100:1(IDX:2),nic:4(IDX:0-3)"], 3),
        (["GRES=gpu:h100:8(IDX:0-7)", "GRES=gpu:4(IDX:0,2,4,6)"], 4),
        (["GRES=gpu:8(IDX:0-7)", "GRES="], 0),
        (["GRES=gpu(CNT:2)"], 2),
        (["GRES=gpumem:8(IDX:0)"], 0),
    ],
)
def test_the_fewest_gpus_of_a_node(nodes, fewest):
    lines = ["   JOB_GRES=gpu:16", *(f"     Nodes=n1 CPU_IDs=0-31 Mem=3200 {each}" for each in nodes), ""]

    assert int(call("backends/slurm/step.sh", "fewest_gpus", "\n".join(lines).encode()).stdout) == fewest


@pytest.mark.parametrize(("code", "is_requeued"), [(3, True), (12, True), (40, True), (4, False), (1, False)])
def test_the_exit_codes_that_a_site_requeues(code, is_requeued):
    config = b"KillWait = 1\nRequeueExit             = 3,10-18\nRequeueExitHold         = 40\n"

    assert (call("backends/slurm/batch.sh", f"is_requeue_exit {code}", config).returncode == 0) == is_requeued


def run_with_events(directory, events):
    """What job.sh prints and decides when its tasks send these lines."""
    script = """state=$RUN JOB_DONE_FILE=$RUN/hidden
        tasks() { cat "$RUN/sent" >&2; }
        run_and_decide_code tasks; echo $code"""
    (directory / "sent").write_text(events)
    return call("backends/local/machine.sh", script, RUN=str(directory)).stdout.decode()


def test_a_done_file_counts_although_only_the_node_that_made_it_sees_it(tmp_path):
    start_task(tmp_path, 'touch "$JOB_DONE_FILE"').finish()
    stopped = "gpujobs-event stopped\n"

    assert run_with_events(tmp_path, stopped + (tmp_path / "events").read_text()) == "0\n"
    assert run_with_events(tmp_path, stopped) == "124\n"


def test_ranks_that_work_on_are_named_once(tmp_path):
    began = "".join(f"gpujobs-rank began {rank} n{rank}\n" for rank in range(3))
    check, finished = "gpujobs-check \n", "gpujobs-rank finished 1\n"

    assert run_with_events(tmp_path, began + check + finished + check) == "0\n"
    assert run_with_events(tmp_path, began + finished + check * 3) == (
        "1 rank(s) have finished. Still working: rank 0 on n0, 2 on n2.\n0\n"
    )


def test_only_a_missing_file_proves_that_a_round_was_removed(tmp_path):
    ask = 'round=$JOB_RUN_DIR; is_round_removed && echo removed || echo "in doubt"'
    (tmp_path / "log.0").symlink_to("log.0")
    unreadable = call("backends/cloud/volume.sh", ask, JOB_RUN_DIR=str(tmp_path))
    (tmp_path / "log.0").unlink()
    missing = call("backends/cloud/volume.sh", ask, JOB_RUN_DIR=str(tmp_path))

    assert (unreadable.stdout, missing.stdout) == (b"in doubt\n", b"removed\n")


@pytest.mark.parametrize(("seconds_later", "answer"), [(0, b"all\n"), (60, b"only this shell\n")])
def test_a_signal_that_slurm_sends_while_the_detector_is_replaced_is_not_repeated(seconds_later, answer):
    text = f"""
        exec {{questions}}<> <(:) {{answers}}<> <(:) {{cleaner}}>/dev/null
        detector=''
        has_signal_reached_all USR2
        SECONDS=$(( new_detector_until - 2 + {seconds_later} ))
        has_signal_reached_all TERM && echo all || echo only this shell
        kill_helpers
    """

    assert call("runner/supervisor.sh", text, SLURM_JOB_ID="1").stdout == answer


def test_a_task_that_is_killed_just_as_it_replaces_the_detector_leaves_none():
    text = """
        exec 5>/dev/null 6>&5
        start_command sleep 600
        add_helper() { echo "$1"; kill -KILL $$; }
        start_signal_detector
    """

    detector = call("runner/supervisor.sh", text).stdout.decode().strip()

    assert detector.isdigit()
    wait_until(lambda: call("runner/basics.sh", f"is_alive {detector}").returncode == 1)
