import click

from airflow_provider.cli.options import json_option, place_options
from airflow_provider.cli.output import answer_json, answer_table


@click.command("status")
@click.argument("job")
@place_options
@json_option
def command(job: str, profile: str | None, conn_id: str | None, as_json: bool) -> None:
    """Show what a job is doing, or how it ended.

    JOB is its id, its name, the start of its name, or its run directory.
    """
    from airflow_provider.cli.describing import detail_rows, details
    from airflow_provider.cli.finding import find_run
    from airflow_provider.cli.place import Place

    backend = Place.open(profile, conn_id).backend
    told = details(backend, find_run(backend, job))
    if as_json:
        answer_json(told)
    else:
        answer_table(detail_rows(told))
