"""Fill the templates of a run's scripts."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from airflow_provider.backends.base import Submission
from airflow_provider.backends.shell.base import shell_path
from airflow_provider.backends.store.scripts import VERIFY_CODE
from airflow_provider.job.launchers import FaultTolerant, Nsight, RayCluster, TemplateLauncher
from airflow_provider.job.layout import RunLayout
from airflow_provider.job.member import Member
from airflow_provider.job.outputs import LOG_PATTERNS
from airflow_provider.job.sites import sites_of
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.variables import marked_names, member_variable, shell_word
from airflow_provider.packaging.cache import recall, remember

KILL_WAIT_SECONDS = 10
# With one of these, the tasks of a node see different GPUs.
_BINDS_GPUS = ("gpus-per-task", "gpu-bind", "ntasks-per-gpu", "tres-per-task")


@dataclass(frozen=True)
class GpuSlice:
    """Which of a machine's `total` GPUs a node gets: from `first`, and `step` further for each next node."""

    total: int
    first: int
    step: int


class _CompiledTemplates(jinja2.BytecodeCache):
    """Each task is a new process. Jinja itself notices another source or Python, but not other settings."""

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        if compiled := recall("templates", self._key(bucket)):
            bucket.bytecode_from_string(compiled)

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        remember("templates", self._key(bucket), bucket.bytecode_to_string())

    def _key(self, bucket: jinja2.bccache.Bucket) -> str:
        return f"{bucket.key} {jinja2.__version__} {Path(__file__).read_text()}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("airflow_provider", "backends"),
        bytecode_cache=_CompiledTemplates(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # Jinja's own comment marker is how bash asks for a length.
        comment_start_string="<#",
        comment_end_string="#>",
    )
    environment.filters.update(quote=shlex.quote, word=shell_word, path=shell_path, log_path=_log_path)
    environment.filters.update(words=_words)
    environment.tests.update(of_the_rank=_is_of_the_rank)
    return environment


def _words(words: Sequence[str]) -> str:
    return " ".join(map(shell_word, words))


def _is_of_the_rank(text: str) -> bool:
    return any(name.endswith("_RANK") for name in marked_names(text))


def _log_path(pattern: str) -> str:
    """A shell word for a log_file. A relative one starts at the run directory."""
    start = '"$HOME"/' if pattern.startswith("~/") else "" if pattern.startswith("/") else '"$JOB_RUN_DIR"/'
    pieces = re.split(r"%(.)", pattern.removeprefix("~/"))
    return start + "".join(
        f'"${LOG_PATTERNS[piece]}"' if index % 2 and piece != "%" else shlex.quote(piece)
        for index, piece in enumerate(pieces)
        if piece
    )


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
        variables={**layout.variables, "JOB_CHECKPOINT_DIR": submission.info.checkpoint_dir},
        sites=sites_of(submission.spec),
        task_dir=layout.task_dir(submission.info.owner),
        verify_code=VERIFY_CODE,
        **values,
    )


def member_script(template: str, submission: Submission, member: Member, **values: object) -> str:
    """The script that starts a member's tasks. `template` is runner/member.sh.j2, or extends it."""
    group = RunLayout(submission.run_dir)
    variables = {
        **group.of_member(member.name).variables,
        "JOB_CODE_DIR": f"{group.variables['JOB_CODE_DIR']}/{member.code_dir}".rstrip("/"),
        "JOB_CHECKPOINT_DIR": f"{submission.info.checkpoint_dir}/{member.name}",
    }
    return render(template, spec=member.spec, member=member, layout=group, variables=variables, **values)


def supervised_member_script(submission: Submission, member: Member, gpu_slice: GpuSlice | None) -> str:
    # The group keeps the time limit.
    values = supervisor_values(member.spec) | {"seconds": None, "gpu_slice": gpu_slice}
    return member_script("runner/member.sh.j2", submission, member, **values)


def task_script(spec: JobSpec, member: Member | None = None, neighbours: Sequence[Member] = ()) -> str:
    """`neighbours` are the members that have a copy on each of the task's nodes."""
    variables = [member_variable("HOST", each.name).removeprefix("JOB_HOST_") for each in neighbours]
    return render(
        "runner/task.sh.j2",
        spec=spec,
        member=member,
        neighbours=variables,
        starter=spec.starter,
        is_fault_tolerant=isinstance(spec.starter, FaultTolerant),
        binds_gpus=any(flags.get(name) for flags in (spec.sbatch, spec.srun) for name in _BINDS_GPUS),
    )


def command_script(spec: JobSpec) -> str:
    text, words = _command(spec)
    return render(
        "runner/command.sh.j2", spec=spec, starter=spec.starter, stages=_stages(spec), text=text, words=words
    )


def _command(spec: JobSpec) -> tuple[str | None, list[str] | None]:
    """Shell text, or else exact words."""
    command = spec.command
    if isinstance(spec.starter, TemplateLauncher):
        return spec.starter.around(command.strip() if isinstance(command, str) else _words(command)), None
    before = spec.launcher.words() if spec.launcher else []
    if isinstance(command, str):
        return f"{_words(before)} {command.lstrip()}" if before else command, None
    return None, [*before, *command]


def _stages(spec: JobSpec) -> list[str]:
    """The scripts in runner/launchers/ that stand around the command, the outermost first."""
    wanted = {
        "mpi": spec.is_mpi,
        "nsight": isinstance(spec.launcher, Nsight),
        "ray": isinstance(spec.starter, RayCluster),
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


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
