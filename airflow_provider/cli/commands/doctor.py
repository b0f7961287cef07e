import sys

import click

from airflow_provider.cli.options import json_option, place_options


@click.command("doctor")
@place_options
@click.option(
    "--wait", default="2m", show_default=True, metavar="TIME", help="How long to wait for the tiny job."
)
@json_option
def command(profile: str | None, conn_id: str | None, wait: str, as_json: bool) -> None:
    """Check a connection or profile from end to end, and say how to mend each fault.

    The last check runs a tiny job. The exit code is 1 if a check fails.
    """
    from airflow_provider.cli.doctor import examine, report
    from airflow_provider.job.values import parse_duration_with_unit

    findings = examine(profile, conn_id, parse_duration_with_unit("--wait", wait))
    sys.exit(0 if report(findings, as_json=as_json) else 1)
