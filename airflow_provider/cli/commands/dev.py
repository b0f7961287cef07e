import click

from airflow_provider.cli.options import JobCommand, JobFlags, job_options, json_option, place_options
from airflow_provider.cli.output import answer, answer_json, answer_table, say

_name = click.argument("name", required=False)
_ports = click.option(
    "--port",
    "ports",
    multiple=True,
    metavar="[HERE:]THERE",
    help="Forward a port of the space, such as 8888.",
)

_WAYS_IN = """\
The dev space {name} is up, as job {job_id}. Put this line at the top of ~/.ssh/config, once:
    {include}
Then open it with any of:
    ssh {host}
    {editors[code]}
    {editors[cursor]}
`gpujobs dev connect {name}` needs no such line. `gpujobs dev stop {name}` ends the job."""


class _NameFirst(JobCommand):
    """To a JobCommand, the first word that is no flag would end the flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_name = args and not args[0].startswith("-") and not ctx.resilient_parsing
        return super().parse_args(ctx, [*args[1:], "--", args[0]] if has_name else args)


@click.group("dev")
def command() -> None:
    """Keep a job with an SSH server, for an editor or a notebook."""


@command.command(cls=_NameFirst)
@click.argument("name", default="dev")
@click.option("--key", type=click.Path(), help="The SSH key to admit. Default: the usual one in ~/.ssh.")
@_ports
@place_options
@job_options
@json_option
def start(
    name: str,
    key: str | None,
    ports: tuple[str, ...],
    profile: str | None,
    conn_id: str | None,
    job: JobFlags,
    as_json: bool,
) -> None:
    """Start a dev space, and say how to open it.

    It lasts until it is stopped, and 8 hours at most unless a time limit is set.
    """
    from airflow_provider.cli.interactive import dev
    from airflow_provider.cli.interactive.space import Space
    from airflow_provider.cli.place import Place

    space, forwards = Space.named(name), dev.parse_forwards(ports)
    dev.start(space, Place.open(profile, conn_id), job, key, forwards)
    if as_json:
        answer_json(dev.describe(space))
    else:
        answer(_WAYS_IN.format_map(dev.describe(space)))


@command.command()
@_name
@_ports
def connect(name: str | None, ports: tuple[str, ...]) -> None:
    """Open a shell in a dev space. The space stays when you leave."""
    from airflow_provider.cli.interactive import dev
    from airflow_provider.cli.interactive.space import Space

    dev.connect(Space.find(name), dev.parse_forwards(ports))


@command.command()
@_name
@_ports
def forward(name: str | None, ports: tuple[str, ...]) -> None:
    """Keep a dev space's ports forwarded, and reconnect after an outage."""
    from airflow_provider.cli.interactive import dev
    from airflow_provider.cli.interactive.space import Space

    dev.forward(Space.find(name), dev.parse_forwards(ports))


@command.command("list")
@json_option
def list_spaces(as_json: bool) -> None:
    """Show the dev spaces that were started from here."""
    from airflow_provider.cli.interactive import dev
    from airflow_provider.cli.interactive.space import Space

    rows = [dev.describe(space) for space in Space.every()]
    for row in rows:
        if row["problem"]:
            say(f"{row['name']}: {row['problem']}")
    if as_json:
        answer_json(rows)
    elif rows:
        cells = [[row["name"], row["job_id"], row["state"], row["editors"]["code"]] for row in rows]
        answer_table([["NAME", "JOB", "STATE", "EDITOR"], *cells])
    else:
        say("There is no dev space.")


@command.command()
@_name
def stop(name: str | None) -> None:
    """Cancel a dev space's job, and remove its SSH config entry."""
    from airflow_provider.cli.interactive import dev
    from airflow_provider.cli.interactive.space import Space

    space = Space.find(name)
    dev.stop(space)
    answer(f"Stopped the dev space {space.name}. Its files stay in {space.record.code_dir}.")
