"""Fill the templates of a run's scripts."""

import shlex
from collections.abc import Iterable, Mapping
from functools import cache

import jinja2

from airflow_provider.backends.base import Submission
from airflow_provider.backends.store.scripts import VERIFY_CODE
from airflow_provider.job.layout import RunLayout
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.variables import shell_word

# A line of a longer secret that is shorter than this, such as a brace, gives nothing away.
_SHORTEST_MASKED_LINE = 4


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("airflow_provider", "backends"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # Jinja's own comment marker is how bash asks for a length.
        comment_start_string="<#",
        comment_end_string="#>",
    )
    environment.filters.update(quote=shlex.quote, word=shell_word)
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def job_script(template: str, submission: Submission, **values: object) -> str:
    """The script that owns the job. `template` extends runner/job.sh.j2."""
    layout = RunLayout(submission.run_dir)
    return render(
        template,
        spec=submission.spec,
        info=submission.info,
        layout=layout,
        task_dir=layout.task_dir(submission.info.owner),
        verify_code=VERIFY_CODE,
        **values,
    )


def task_script(spec: JobSpec) -> str:
    return render("runner/task.sh.j2", spec=spec)


def command_script(spec: JobSpec) -> str:
    launcher = spec.launcher.words() if spec.launcher else []
    if isinstance(spec.command, str):
        before = "".join(f"{shell_word(word)} " for word in launcher)
        text = f"{before}{spec.command.lstrip()}" if before else spec.command
        return render("runner/command.sh.j2", spec=spec, text=text, words=None)
    return render("runner/command.sh.j2", spec=spec, text=None, words=[*launcher, *spec.command])


def secrets_script(values: Mapping[str, str]) -> str:
    return render("runner/secrets.sh.j2", secrets=values, masks=_masks(values.values()))


def _masks(secrets: Iterable[str]) -> list[str]:
    masks: set[str] = set()
    for secret in secrets:
        lines = [line.strip() for line in secret.strip().splitlines()]
        masks.update(line for line in lines if len(lines) == 1 or len(line) >= _SHORTEST_MASKED_LINE)
    return sorted(masks, key=lambda mask: (-len(mask), mask))
