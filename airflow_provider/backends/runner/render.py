"""Fill the templates of a run's scripts."""

import math
import shlex
from collections.abc import Mapping
from functools import cache

import jinja2

from airflow_provider.backends.base import Submission
from airflow_provider.backends.store.scripts import VERIFY_CODE
from airflow_provider.job.layout import RunLayout
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.variables import shell_word

KILL_WAIT_SECONDS = 10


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
    return render("runner/secrets.sh.j2", secrets=values)


def supervisor_values(spec: JobSpec) -> dict[str, object]:
    """For a template that includes runner/supervisor.sh.j2."""
    return {
        "node_count": spec.nodes or 1,
        "task_count": spec.tasks_per_node or 1,
        "seconds": math.ceil(spec.time_limit.total_seconds()) if spec.time_limit else None,
        "kill_wait": KILL_WAIT_SECONDS,
    }
