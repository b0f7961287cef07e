import sys

import click

from airflow_provider.cli.options import json_option, place_options


@click.command("logs")
@click.argument("job")
@place_options
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends, and exit with its code.")
@click.option("--member", metavar="NAME", help="Only this member of a group.")
@click.option("--element", type=int, metavar="INDEX", help="Only this element of an array.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Start with the last N lines.")
@json_option
def command(
    job: str,
    profile: str | None,
    conn_id: str | None,
    follow: bool,
    member: str | None,
    element: int | None,
    tail: int | None,
    as_json: bool,
) -> None:
    """Print a job's log.

    JOB is its id, its name, the start of its name, or its run directory.
    """
    from airflow_provider.cli.describing import info_of
    from airflow_provider.cli.finding import find_run
    from airflow_provider.cli.following import follow_run
    from airflow_provider.cli.logs import LogCopier, logs_of
    from airflow_provider.cli.place import Place

    backend = Place.open(profile, conn_id).backend
    run = find_run(backend, job)
    logs = logs_of(run.job, info_of(run), member, element)
    copier = LogCopier(backend, logs, sys.stdout.buffer, as_json)
    if tail is not None:
        copier.skip_to_last(tail)
    if follow:
        sys.exit(follow_run(backend, run, copier))
    copier.finish()
