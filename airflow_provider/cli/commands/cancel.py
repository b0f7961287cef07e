import click

from airflow_provider.cli.options import json_option, place_options


@click.command("cancel")
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@place_options
@json_option
def command(jobs: tuple[str, ...], profile: str | None, conn_id: str | None, as_json: bool) -> None:
    """Cancel jobs. One that has ended is left as it is.

    JOB is an id, a name, the start of a name, or a run directory.
    """
    from airflow_provider.cli.cancelling import cancel
    from airflow_provider.cli.place import Place

    cancel(Place.open(profile, conn_id).backend, jobs, as_json=as_json)
