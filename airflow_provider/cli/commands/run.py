import sys

import click

from airflow_provider.cli.options import (
    JobCommand,
    JobFlags,
    command_options,
    job_options,
    json_option,
    place_options,
)


@click.command("run", cls=JobCommand, options_metavar="[OPTIONS] [--] COMMAND...")
@place_options
@click.option("--follow", is_flag=True, help="Show the log, and exit with the job's code.")
@click.option("--dry-run", is_flag=True, help="Show the scripts and the files, and submit nothing.")
@json_option
@command_options
@job_options
def command(
    profile: str | None, conn_id: str | None, follow: bool, dry_run: bool, as_json: bool, job: JobFlags
) -> None:
    """Submit a job, and print its id.

    COMMAND is passed on word for word. Flags that are not listed here go to sbatch.
    """
    from airflow_provider.cli.dry_run import show_dry_run
    from airflow_provider.cli.following import run_order
    from airflow_provider.cli.host import TerminalHost
    from airflow_provider.cli.orders import build_order
    from airflow_provider.cli.place import Place

    place = Place.open(profile, conn_id)
    order = build_order(place, job, detached=not follow)
    if dry_run:
        show_dry_run(place, order, job.get("job_name"), as_json=as_json)
    else:
        sys.exit(run_order(TerminalHost(place, job.get("job_name")), order, as_json=as_json))
