"""The pages of real Slurm jobs that wait, fail, are stopped or are detached, in Chromium."""

import re
import secrets
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from harness.browser import Visitor, chromium, plotted_lines
from harness.waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("real_jobs_in_a_browser")]

DAG = r'''
from airflow.sdk import DAG
from airflow_provider import JobOperator, JobSensor
from functools import partial
job = partial(JobOperator, conn_id=CONN_ID, gpus_per_node=2, time_limit="15m", poll_interval="2s")
ELEMENT = """for step in 1 2 3 4 5; do
    echo "{\\"step\\": $step, \\"loss\\": $(( (9 + JOB_INDEX * 9) / step ))}" >>"$JOB_METRICS_FILE"; sleep 1
done; (( JOB_INDEX != 1 ))"""
with DAG(DAG_ID):
    job(task_id="refused", command="true", partition="nowhere")
    job(task_id="broken", command=["python3", "-c", "{}['batch']"])
    job(task_id="queued", command="true", sbatch={"begin": "2099-07-01T12:00:00"})
    job(task_id="on_worker", command="sleep 900", deferrable=False)
    job(task_id="sweep", command=ELEMENT, array="0-2")
    detached = job(task_id="detached", command="sleep 4", wait_for_completion=False)
    sensor = partial(JobSensor, conn_id=CONN_ID, job=detached.output, poll_interval="2s")
    sensor(task_id="sensor") >> sensor(task_id="late_sensor")
'''
# The share of an image's pixels that differ clearly from the colour of the button behind it.
VISIBLE_SHARE = """async image => {
    await image.decode();
    const context = Object.assign(document.createElement("canvas"), {width: 48, height: 48}).getContext("2d");
    context.fillStyle = getComputedStyle(image.closest("a")).backgroundColor;
    context.fillRect(0, 0, 48, 48);
    const [red] = context.getImageData(0, 0, 1, 1).data;
    context.drawImage(image, 0, 0, 48, 48);
    const reds = context.getImageData(0, 0, 48, 48).data.filter((_, index) => index % 4 === 0);
    return reds.filter((each) => Math.abs(each - red) > 100).length / reds.length;
}"""


@pytest.fixture(scope="module")
def run(airflow, cluster):
    conn_id = airflow.add_connection(f"pages{secrets.token_hex(4)}", cluster.connection())
    run = airflow.trigger(airflow.add_dag(f"CONN_ID = {conn_id!r}\n{DAG}"))
    yield run
    run.mark_run("failed")


@pytest.fixture(scope="module")
def visitor(airflow):
    with chromium() as browser:
        options = {"viewport": {"width": 1280, "height": 800}, "timezone_id": "Asia/Tokyo"}
        yield (visitor := Visitor(browser, airflow, **options).log_in(then="/gpujobs/jobs"))
        assert visitor.complaints == []


@pytest.fixture
def open_tab(visitor, run):
    def open_tab(task):
        visitor.page.goto(f"/dags/{run.dag_id}/runs/{quote(run.run_id)}/tasks/{task}/plugin/gpu-job")
        return visitor.frame

    return open_tab


def figure(tab, label):
    return tab.locator(f"#summary .figures div:has(dt:text-is('{label}')) dd")


def accounted_hours(cluster, name):
    """Each of these jobs has two GPUs."""
    ids = ",".join(job.id for job in cluster.jobs(name))
    seconds = cluster.run("sacct", "-XnP", "--format=ElapsedRaw", f"--jobs={ids}").split()
    return 2 * sum(map(int, seconds)) / 3600


def test_a_refused_submit_shows_slurms_words_and_leads_to_the_log(visitor, run, open_tab):
    tab = open_tab("refused")

    expect(tab.locator("#error")).to_contain_text("partition")
    tab.get_by_role("link", name="Open the log").click()

    expect(visitor.page).to_have_url(re.compile(r"/tasks/refused$"))


def test_a_failed_job_shows_its_traceback_and_an_open_tab_follows_a_clear(run, open_tab):
    run.wait_for("broken", "failed")
    tab = open_tab("broken")
    expect(tab.locator("#failure")).to_contain_text(re.compile("KeyError: 'batch'.*Fix the error", re.DOTALL))
    # A busy scheduler may queue a resumed try before it hears of the deferral, and then fails that try.
    # A spare try follows, so the numbers vary.
    next_try = run.try_number("broken") + 1

    run.clear("broken")

    expect(tab.locator("#timeline")).to_contain_text(f"Try {next_try}")
    run.wait_for("broken", "failed")
    last_log = re.compile(rf"try_number={run.try_number('broken')}$")
    expect(tab.locator("#failure a")).to_have_attribute("href", last_log)


def test_a_queued_job_shows_its_start_in_the_visitors_zone(open_tab):
    tab = open_tab("queued")

    expect(figure(tab, "Expected start")).to_have_text(re.compile(r"2099-07-0. .*GMT\+9"))
    expect(figure(tab, "GPUs")).to_have_text("2 requested")
    expect(tab.locator("#summary")).to_contain_text("Its earliest start time has not come")


def test_a_task_that_is_marked_on_its_worker_shows_a_cancel_and_its_hours(run, open_tab):
    tab = open_tab("on_worker")
    expect(tab.locator("#summary .badge")).to_have_text("Running")

    run.mark("on_worker", "failed")

    expect(tab.locator("#summary .badge")).to_have_text("Cancelled")
    assert float(figure(tab, "GPU-hours").inner_text()) > 0


def test_an_array_has_a_curve_for_each_element_and_the_schedulers_hours(cluster, run, open_tab):
    run.wait_for("sweep", "failed")
    tab = open_tab("sweep")

    assert [line[-1] for line in plotted_lines(tab, "loss")] == [[5, 1], [5, 3], [5, 5]]
    expect(figure(tab, "Failed indices")).to_have_text("1")
    expect(figure(tab, "GPUs")).to_have_text("2 each")
    # The page rounds, and accounting may be a second late for each element.
    hours = float(figure(tab, "GPU-hours").inner_text())
    assert hours == pytest.approx(accounted_hours(cluster, "sweep"), abs=0.003)


def test_a_sensor_shows_a_job_that_had_ended_before_it(airflow, run, open_tab):
    run.wait_for("late_sensor", "success")

    for task in ("detached", "sensor", "late_sensor"):
        expect(open_tab(task).locator("#summary .badge")).to_have_text("Succeeded")
    tasks = f"/dags/{run.dag_id}/dagRuns/{quote(run.run_id)}/taskInstances"
    links = airflow.api("GET", f"{tasks}/late_sensor/links")["extra_links"]
    assert links["Job page"].endswith("/tasks/late_sensor/plugin/gpu-job")


def test_the_list_shows_its_filter_a_detached_jobs_end_and_its_icon(visitor, cluster, run):
    run.wait_for("sensor", "success")
    visitor.page.goto("/plugin/gpu-jobs")
    frame = visitor.frame

    frame.get_by_role("link", name=run.dag_id).click()

    expect(frame.locator(".filter")).to_be_in_viewport()
    row = frame.get_by_role("row").filter(has_text="detached")
    expect(row).to_contain_text("Succeeded")
    hours = float(row.get_by_role("cell").last.inner_text())
    assert hours == pytest.approx(accounted_hours(cluster, "detached"), abs=0.0012)
    icon = visitor.page.get_by_role("link", name="GPU Jobs").locator("img")
    assert wait_until(lambda: icon.evaluate(VISIBLE_SHARE) > 0.1)
