import sys

import click

from airflow_provider.cli.options import JobCommand, JobFlags, job_options, place_options


@click.command("shell", cls=JobCommand)
@click.argument("words", metavar="[-- COMMAND]", nargs=-1)
@click.option("--job", "running", metavar="JOB", help="Enter this job, and allocate nothing.")
@click.option("--node", metavar="RANK_OR_NAME", help="Which of its nodes. Default: the first.")
@click.option("--member", metavar="NAME", help="Which member of a group.")
@click.option("--index", type=int, metavar="N", help="Which element of an array.")
@place_options
@job_options
def command(
    words: tuple[str, ...],
    running: str | None,
    node: str | None,
    member: str | None,
    index: int | None,
    profile: str | None,
    conn_id: str | None,
    job: JobFlags,
) -> None:
    """Open a shell in a new allocation, or in a running job.

    It has the job's code, container and environment. COMMAND runs in place of bash, and gives the exit
    code. A new allocation ends with the shell, and lasts 2 hours at most unless a time limit is set.
    """
    if running is None and (node or member or index is not None):
        raise click.UsageError("--node, --member and --index say where to enter a job. Add --job.")
    if running is not None and any(job.values()):
        flag = next((f"--{name.replace('_', '-')}" for name in job if name != "sbatch_words"), None)
        raise click.UsageError(
            f"{flag or job['sbatch_words'][0]} describes a new job. Drop it, or drop --job."
        )

    from airflow_provider.cli.finding import find_run
    from airflow_provider.cli.interactive.holding import enterable
    from airflow_provider.cli.interactive.visits import find_spot, visit_job, visit_new_job
    from airflow_provider.cli.place import Place

    place = Place.open(profile, conn_id)
    if running is None:
        sys.exit(visit_new_job(place, job, words))
    backend = enterable(place)
    sys.exit(visit_job(backend, find_spot(find_run(backend, running), node or "0", member, index), words))
