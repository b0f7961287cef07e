"""The pages in Airflow's UI, as people meet them."""

import json
import os
import re
import secrets
import shutil
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from airflow_provider.job.serialization import to_json
from airflow_provider.lifecycle.history import HISTORY_KEY, History
from harness.browser import Visitor, chromium, plotted_lines
from harness.dag_run import DagRun
from harness.example_dags import add_example
from harness.recorded import add_empty_dags, past_job, store_task_state
from harness.waiting import wait_until

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def launch(page, **fields):
    """Fill the Trigger form, and return the id of the run."""
    page.get_by_test_id("trigger-dag-button").click()
    for name, value in fields.items():
        page.locator(f"[name=element_{name}]").fill(value)
    with page.expect_response(lambda answer: answer.request.method == "POST") as triggered:
        page.get_by_test_id("trigger-dag-submit").click()
    return triggered.value.json()["dag_run_id"]


def assert_grows(measure):
    first = wait_until(measure, 180, interval=1)
    assert wait_until(lambda: measure() > first, 180, interval=1)


def logged_step(page):
    steps = re.findall(r"step (\d+)/9000", page.locator("#root").text_content())
    return max(map(int, steps), default=0)


def mark_failed(page):
    page.get_by_role("button", name="Mark Task Instance as").click()
    page.get_by_role("menuitem", name="Failed").click()
    page.get_by_role("button", name="Confirm").click()


def test_a_person_launches_watches_and_cancels_a_job(airflow, cluster, browser):
    conn_id = airflow.add_connection(f"form{secrets.token_hex(4)}", cluster.connection())
    dag_id = add_example(airflow, "form_run.py", conn_id, code="light")
    visitor = Visitor(browser, airflow).log_in(then=f"/dags/{dag_id}")
    page, tab = visitor.page, visitor.frame

    run_id = launch(page, nodes="2", gpus_per_node="1", extra_args="--steps 9000")
    task_page = f"/dags/{dag_id}/runs/{quote(run_id)}/tasks/train"
    page.goto(task_page)
    assert_grows(lambda: logged_step(page))

    page.goto(f"{task_page}/details")
    page.get_by_role("link", name="Job page").click()
    expect(tab.locator("#summary")).to_contain_text(re.compile(r"Running.*GPUs\s*2", re.DOTALL))
    job_id = tab.get_by_role("heading", level=1).inner_text().removeprefix("Job ")
    tab.get_by_text("job.sh", exact=True).click()
    tab.locator("[data-metric=loss]").get_by_label("Log scale").check()
    assert_grows(lambda: plotted_lines(tab, "loss")[-1][-1][0])
    expect(tab.locator("[data-metric=loss]").get_by_label("Log scale")).to_be_checked()
    expect(tab.locator("details[open]")).to_contain_text("#SBATCH")

    mark_failed(page)
    [name] = {job.name for job in cluster.jobs("train") if job.id == job_id}
    cluster.assert_recorded(name, "CANCELLED")
    # Airflow 3.4 lets a trigger write XComs only while its task is deferred.
    expect(tab.locator("#summary .badge")).to_have_text(
        "Cancelled" if airflow.is_3_3 else "Last seen running"
    )
    assert visitor.foreign_requests == []
    assert visitor.complaints == []
    page.context.close()


def hugging_face_job(directory):
    """Defaults with which a job reaches the model hub as this process does, and runs until `go` exists."""
    programs = Path(sys.executable).parent
    (torchrun := directory / "torchrun").write_text(
        f'#!/bin/sh\n"{programs}/torchrun" "$@" || exit\nuntil [ -e "{directory}/go" ]; do sleep 0.5; done\n'
    )
    torchrun.chmod(0o755)
    passed_on = re.compile(r"HF_\w+|SSL_CERT_\w+|\w+_CA_BUNDLE|(https?|no)_proxy", re.IGNORECASE)
    env = {name: value for name, value in os.environ.items() if passed_on.fullmatch(name)}
    return {"env": {"no_proxy": "", **env}, "setup": f'PATH="{directory}:$PATH"', "poll_interval": 2}


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_hugging_face_example_plots_its_loss_and_promotes_only_a_better_model(airflow, browser, tmp_path):
    connection = {"conn_type": "gpujobs_local", "extra": {"root_dir": str(tmp_path / "root")}}
    conn_id = airflow.add_connection(f"finetune{secrets.token_hex(4)}", connection)
    defaults = hugging_face_job(tmp_path)
    dag_id = add_example(airflow, "finetune.py", conn_id, code="language_model", defaults=defaults)
    visitor = Visitor(browser, airflow).log_in(then=f"/dags/{dag_id}")
    page, tab = visitor.page, visitor.frame

    run = DagRun(airflow, dag_id, launch(page, steps="3"))
    run.wait_for_log("train", "so the job starts from the beginning")
    page.goto(f"/dags/{dag_id}/runs/{quote(run.run_id)}/tasks/train")
    page.get_by_role("link", name="GPU Job", exact=True).click()
    wait_until(lambda: len(plotted_lines(tab, "train/loss")[0]) == 3, 400, interval=1, explain=run.report)
    expect(tab.locator("#summary .badge")).to_have_text("Running")
    (tmp_path / "go").touch()

    run.wait_for("promote", "success", timeout=400)
    model = run.xcom("train")["checkpoint_dir"]
    assert [score["model"] for score in run.xcom("evaluate")["result"]] == [model, "distilbert/distilgpt2"]
    assert airflow.api("GET", "/variables/promoted_model")["value"] == model
    assert visitor.complaints == []
    page.context.close()

    airflow.trigger(dag_id, conf={"steps": 1}).wait_for("promote", "skipped", timeout=400)
    assert airflow.api("GET", "/variables/promoted_model")["value"] == model
    shutil.rmtree(tmp_path / "root/checkpoints")


@pytest.fixture(scope="module")
def runs(airflow):
    """By kind, a run whose task recorded a job with the id `job-of-<kind>`. See `dag_rights.py`."""
    suffix = secrets.token_hex(4)
    dag_ids = {kind: f"{kind}_{suffix}" for kind in ("open", "nologs", "closed", "damaged")}
    add_empty_dags(airflow, dag_ids.values())
    runs = {kind: airflow.trigger(dag_id) for kind, dag_id in dag_ids.items()}
    for kind, dag_id in dag_ids.items():
        job = past_job(job_id=f"job-of-{kind}", console_url=f"{airflow.url}/api/v2/version")
        history = "{" if kind == "damaged" else json.dumps(to_json(History((job,))))
        store_task_state(airflow, dag_id, HISTORY_KEY, history)
    return runs


def job_url(run):
    return f"/gpujobs/dags/{run.dag_id}/job?run_id={quote(run.run_id)}&task_id=train"


def visit(visitor, url):
    """The status, and the kinds of job that the answer tells of."""
    answer = visitor.page.goto(url)
    return answer.status, set(re.findall(r"job-of-(\w+)", answer.text()))


def test_a_visitor_who_is_not_logged_in_gets_nothing(airflow, browser, runs):
    visitor = Visitor(browser, airflow)

    assert visit(visitor, job_url(runs["open"])) == (401, set())
    assert visit(visitor, "/gpujobs/jobs") == (401, set())


def test_a_user_gets_nothing_of_a_dag_without_the_right_to_its_logs(airflow, browser, runs):
    guest = Visitor(browser, airflow).log_in("guest", then="/gpujobs/jobs")

    assert visit(guest, job_url(runs["open"])) == (200, {"open"})
    assert visit(guest, "/gpujobs/jobs") == (200, {"open"})
    for run in (runs["closed"], runs["nologs"]):
        assert run.dag_id not in guest.page.content()
    for run in (runs["closed"], runs["nologs"]):
        assert visit(guest, job_url(run)) == (403, set())
        assert visit(guest, f"{job_url(run)}&dag_id={runs['open'].dag_id}") == (403, set())
        assert visit(guest, f"/gpujobs/jobs?dag={run.dag_id}") == (200, set())


@pytest.mark.full
def test_the_list_leads_to_a_job_and_its_console_in_airflows_theme(airflow, browser, runs):
    visitor = Visitor(browser, airflow).log_in(then="/plugin/gpu-jobs")
    page, frame = visitor.page, visitor.frame

    expect(frame.get_by_text("cannot be read")).to_be_visible()
    expect(frame.locator("html")).to_have_css("color-scheme", "light")
    page.get_by_role("button", name="User").click()
    page.get_by_role("menuitem", name="Appearance").click()
    page.get_by_role("menuitemradio", name="Dark Mode").click()
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")

    frame.get_by_role("link", name=runs["closed"].dag_id).click()
    expect(frame.get_by_role("heading", name=f"Jobs of {runs['closed'].dag_id}")).to_be_visible()
    frame.get_by_role("link", name="train").click()
    with page.context.expect_page() as opened:
        frame.get_by_role("link", name="Open console").click()

    expect(opened.value).to_have_url(f"{airflow.url}/api/v2/version")
    expect(frame.get_by_role("heading", level=1)).to_have_text("Job job-of-closed")
    assert visitor.foreign_requests == []
    assert visitor.complaints == []
    page.context.close()
