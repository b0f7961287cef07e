import click

from airflow_provider.cli.options import json_option, place_options
from airflow_provider.cli.output import answer_json, answer_table, say


@click.command("list")
@place_options
@click.option(
    "--limit", type=click.IntRange(0), default=20, show_default=True, help="How many ended jobs to show."
)
@json_option
def command(profile: str | None, conn_id: str | None, limit: int, as_json: bool) -> None:
    """List all live jobs and the latest that have ended."""
    from airflow_provider.cli import describing
    from airflow_provider.cli.finding import all_runs
    from airflow_provider.cli.place import Place

    backend = Place.open(profile, conn_id).backend
    runs = all_runs(backend)
    rows = [describing.summary(*each) for each in describing.live_and_latest(backend, runs, limit)]
    if as_json:
        answer_json(rows)
    elif rows:
        answer_table(
            [("JOB", "STATE", "EXIT", "SUBMITTED", "FROM", "NAME"), *map(describing.table_row, rows)]
        )
    else:
        say("No jobs.")
    if len(runs) > len(rows):
        say(f"{len(runs) - len(rows)} older jobs are left out. --limit shows more.")
    if not backend.reaches_ended_runs:
        say("On a cloud, jobs that have ended are not listed. `gpujobs status` finds them by id or name.")
