"""Submit, poll and cancel on Slurm."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from airflow_provider.backends.base import Element, Submission
from airflow_provider.backends.checkup import Check
from airflow_provider.backends.containers.setup import Containers, ContainerSettings
from airflow_provider.backends.rundir import reading
from airflow_provider.backends.rundir.arrays import Marks
from airflow_provider.backends.rundir.backend import RunDirBackend
from airflow_provider.backends.runner.render import KILL_WAIT_SECONDS, job_script, member_script
from airflow_provider.backends.shell.base import Shell
from airflow_provider.backends.slurm import arrays, request, verdict
from airflow_provider.backends.slurm.checkup import SlurmCheckup
from airflow_provider.backends.slurm.commands import NOT_INSTALLED, Commands
from airflow_provider.backends.slurm.door import SlurmDoor
from airflow_provider.backends.slurm.refusals import submit_error
from airflow_provider.backends.slurm.rows import Row, parse_accounting, parse_queue
from airflow_provider.backends.slurm.settings import SlurmSettings
from airflow_provider.backends.slurm.whole_job import whole_job_flags
from airflow_provider.job.errors import GpuJobsError, InvalidJob, Outage, Refused, Throttled
from airflow_provider.job.flags import Flags, flag_words
from airflow_provider.job.identity import TOKEN_LENGTH, JobRef
from airflow_provider.job.layout import Roots
from airflow_provider.job.record import Record
from airflow_provider.job.sites import sites_of
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.status import JobStatus, State


@dataclass(frozen=True)
class _Sighting:
    job: JobRef
    record: Record
    rows: Sequence[Row]
    marks: Marks | None = None

    @property
    def deciding_row(self) -> Row | None:
        return verdict.deciding_row(self.rows, self.record)

    @property
    def job_id(self) -> str | None:
        row = self.deciding_row
        return row.leader_id if row else verdict.known_id(self.job, self.record)

    @property
    def is_live(self) -> bool:
        row = self.deciding_row
        return row is not None and not verdict.is_final(row)

    @property
    def may_be_hidden(self) -> bool:
        """Before 22.05, `--states=all` leaves out live jobs in states such as REQUEUE_HOLD and SIGNALING."""
        if self.is_live or not self.job_id or (self.rows and not self.marks):
            return False
        return self.record.outcome().state not in (State.SUCCEEDED, State.FAILED)

    @property
    def live_ids(self) -> set[str]:
        return {
            row.leader_id if self.marks else row.whole_id for row in self.rows if not verdict.is_final(row)
        }


class SlurmBackend(RunDirBackend):
    queues_dependencies = True

    def __init__(
        self, shell: Shell, roots: Roots, settings: SlurmSettings, containers: ContainerSettings
    ) -> None:
        if re.search(r"[%\\]", roots.root_dir):
            raise InvalidJob("root_dir cannot hold '%' or '\\', which Slurm rewrites in a log's path.")
        self._settings = settings
        self._commands = Commands(settings)
        super().__init__(shell, roots, Containers("slurm", shell, containers, self._commands.log_in()))
        self.lost_after = settings.lost_after

    def describe(self) -> str:
        version = self._call(self._commands.version()).decode(errors="replace").strip()
        return f"Reached {version} as {self._shell.label}. Runs go under {self._check_root()}."

    def _own_checks(self, spec: JobSpec, partitions: Collection[str]) -> list[Check]:
        return SlurmCheckup(self._shell, self._settings).checks(spec, partitions)

    @property
    def door(self) -> SlurmDoor:
        return SlurmDoor(self._shell, self._commands)

    def check_job(self, job: JobRef) -> None:
        if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", str(job.job_id)):
            raise InvalidJob(f"job must be a Slurm job id, such as 123 or 123_4, not {job.job_id!r}.")

    def job_script(self, submission: Submission) -> str:
        components = [request.directives(flags) for flags in self._sbatch_flags(submission)]
        return job_script(
            "slurm/group.sh.j2" if submission.spec.members else "slurm/job.sh.j2",
            submission,
            directives=[line for lines in components for line in ("hetjob", *lines)][1:],
            srun=flag_words(request.srun_flags(submission.spec)),
            megabytes=request.megabytes,
            kill_wait=KILL_WAIT_SECONDS,
        )

    def member_scripts(self, submission: Submission) -> Mapping[str, str]:
        sites = sites_of(submission.spec)
        return {
            member.name: member_script(
                "slurm/member.sh.j2",
                submission,
                member,
                srun=flag_words(request.step_flags(member, site, is_heterogeneous=len(sites) > 1)),
            )
            for site in sites
            for member in site.members
        }

    def submit(self, submission: Submission) -> str:
        try:
            return super().submit(replace(submission, spec=request.settled(submission.spec, self._settings)))
        except Throttled as error:
            if submission.info.array and "MaxSubmit" in str(error) and not self._has_live_jobs():
                raise Refused(
                    "The array has more elements than this user may have in the queue. Split it, or use "
                    f"another qos. {error}"
                ) from None
            raise

    def _has_live_jobs(self) -> bool:
        rows = parse_queue(self._call(self._commands.queue(())).decode(errors="replace"))
        return not all(map(verdict.is_final, rows))

    def poll(self, jobs: Collection[JobRef]) -> Mapping[JobRef, JobStatus | None]:
        sightings = self._look(jobs)
        self._cancel_duplicates(sightings)
        accounting = self._accounting({each.job_id for each in sightings if not (each.is_live or each.marks)})
        return {each.job: _status(each, accounting) for each in sightings}

    def read_elements(self, job: JobRef, result_bytes: int) -> Mapping[int, Element]:
        [sighting], stored = self._look([job]), self._stored_elements(job, result_bytes)
        owners = (str(element.record.owner_id or "").partition("_")[0] for element in stored.values())
        ids = {sighting.job_id, *owners}
        accounting = self._accounting(ids)
        accounted = [row for job_id in ids for row in _account_of(sighting, accounting.get(job_id or "", ()))]
        return arrays.final_elements(stored, sighting.rows, accounted)

    def _stop(self, job: JobRef) -> None:
        [sighting] = self._look([job])
        if sighting.live_ids:
            self._call(self._commands.cancel(sighting.live_ids if job.run_dir else [str(job.job_id)]))

    def _start_job(self, submission: Submission) -> str:
        flags = {name: value for each in self._sbatch_flags(submission) for name, value in each.items()}
        return self._commands.start_job(request.overruling_variables(flags))

    def _start_error(self, message: str) -> GpuJobsError:
        return submit_error(message)

    def _sbatch_flags(self, submission: Submission) -> list[Flags]:
        """For each component."""
        specs = [site.request for site in sites_of(submission.spec)] or [submission.spec]
        whole = whole_job_flags(submission)
        return [{**request.sbatch_flags(spec, self._settings, submission.run_dir), **whole} for spec in specs]

    def _call(self, script: str, payload: Sequence[bytes] = ()) -> bytes:
        reply = self._shell.run(script, payload)
        if reply.exit_code == NOT_INSTALLED:
            raise Refused(f"On {self._shell.label}: {reply.stderr.strip()}")
        if reply.exit_code:
            raise Outage(
                f"Slurm on {self._shell.label} did not answer: {reply.stderr.strip() or 'timed out'}"
            )
        return reply.stdout

    def _look(self, jobs: Collection[JobRef]) -> list[_Sighting]:
        ours = [job for job in jobs if job.run_dir]
        other_ids = {str(job.job_id) for job in jobs if not job.run_dir}
        # The queue first: once it calls a job final, the job's record is complete.
        script = f"{self._commands.queue(other_ids)}printf '\\0'\n{reading.READ_RECORDS}"
        answer = self._call(script, reading.path_list(str(job.run_dir) for job in ours))
        queue, _, records = answer.partition(b"\0")
        record_of = dict(zip(ours, reading.parse_records(records), strict=True))

        def sightings(listed: bytes) -> list[_Sighting]:
            rows = _index(parse_queue(listed.decode(errors="replace")))
            return [_sighting(job, *record_of.get(job, (Record(), None)), rows) for job in jobs]

        seen = sightings(queue)
        if any(each.may_be_hidden for each in seen):
            return sightings(queue + self._call(self._commands.queue(other_ids, only_live=True)))
        return seen

    def _cancel_duplicates(self, sightings: Sequence[_Sighting]) -> None:
        """A duplicate would leave as soon as it started, but until then it holds a place in the queue."""
        claimed = (each for each in sightings if each.record.owner_id)
        if ids := [job_id for each in claimed for job_id in each.live_ids - {each.record.owner_id}]:
            self._shell.run(self._commands.cancel(ids))

    def _accounting(self, job_ids: Collection[str | None]) -> Mapping[str, Sequence[Row]]:
        if not (ids := list(filter(None, job_ids))):
            return {}
        return _index(parse_accounting(self._call(self._commands.accounting(ids)).decode(errors="replace")))


def _index(rows: Sequence[Row]) -> Mapping[str, Sequence[Row]]:
    """Rows by id and by token, so that a poll stays linear in the number of jobs."""
    index: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        for key in {row.job_id, row.leader_id, row.name[-TOKEN_LENGTH:]}:
            index[key].append(row)
    return index


def _sighting(
    job: JobRef, record: Record, marks: Marks | None, index: Mapping[str, Sequence[Row]]
) -> _Sighting:
    keys = (verdict.known_id(job, record) or "", job.name[-TOKEN_LENGTH:])
    candidates = dict.fromkeys(row for key in keys for row in index.get(key, ()))
    return _Sighting(job, record, [row for row in candidates if verdict.is_ours(row, job, record)], marks)


def _status(seen: _Sighting, accounting: Mapping[str, Sequence[Row]]) -> JobStatus | None:
    if seen.marks:
        was_submitted = seen.job_id or seen.marks.states or seen.record.cancellation
        return arrays.whole_status(seen.marks, seen.record, seen.rows, seen.job_id) if was_submitted else None
    accounted = _account_of(seen, accounting.get(seen.job_id or "", ()))
    return verdict.job_status(seen.job, seen.record, seen.rows, accounted)


def _account_of(sighting: _Sighting, candidates: Sequence[Row]) -> list[Row]:
    """A step's row follows that of its job, which tells it from a step of an older job with the same id."""
    rows, is_ours = [], False
    for row in candidates:
        if not row.is_step:
            is_ours = verdict.is_ours(row, sighting.job, sighting.record)
        if is_ours:
            rows.append(row)
    return rows
