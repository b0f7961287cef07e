import click

from airflow_provider.cli.options import json_option, place_options
from airflow_provider.cli.output import answer, answer_json


@click.command("cancel")
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@place_options
@json_option
def command(jobs: tuple[str, ...], profile: str | None, conn_id: str | None, as_json: bool) -> None:
    """Cancel jobs. One that has ended is left as it is.

    JOB is an id, a name, the start of a name, or a run directory.
    """
    from airflow_provider.cli.describing import info_of, poll, show_task, summary
    from airflow_provider.cli.finding import all_runs, find_run
    from airflow_provider.cli.place import Place
    from airflow_provider.job.status import Cancellation, State

    backend = Place.open(profile, conn_id).backend
    known = all_runs(backend)
    runs = [find_run(backend, job, known) for job in jobs]
    rows = []
    for run, status in zip(runs, poll(backend, runs), strict=True):
        # A job without a trace may yet turn up, as its submit may still be under way.
        may_run = status.state.is_live or (status.state is State.LOST and not run.is_closed)
        if may_run:
            backend.cancel(run.job, Cancellation("it was cancelled with gpujobs"))
        told = summary(run, status)
        if status.state is State.PENDING and not told["task"] and info_of(run).secret_keys:
            # A job removes its own secrets, and this one will never start.
            backend.close_run(run.job)
        rows.append(
            {"job_id": told["job_id"], "name": told["name"], "was": told["state"], "cancelled": may_run}
        )
        if not as_json:
            name, task = told["job_id"] or told["name"], told["task"]
            of_task = f" of the task {show_task(task)}" if task else ""
            answer(
                f"Cancelled job {name}{of_task}." if may_run else f"Job {name} has ended as {told['state']}."
            )
    if as_json:
        answer_json(rows)
