"""Submit, poll and cancel on any cloud."""

import base64
import logging
import os
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from airflow_provider.backends.base import (
    LOG_TAIL_BYTES,
    Backend,
    Inventory,
    LogChunk,
    LogRange,
    Outputs,
    PredecessorOpen,
    Removal,
    StoredRun,
    Submission,
    Upload,
)
from airflow_provider.backends.cloud import names, request, verdict
from airflow_provider.backends.cloud.library import Entry, library_of
from airflow_provider.backends.cloud.mover import Mover
from airflow_provider.backends.cloud.platform import Phase, Platform, Workload
from airflow_provider.backends.cloud.story import Story
from airflow_provider.backends.runner.files import parse_info, show_scripts
from airflow_provider.job.errors import CodeGone, GpuJobsError, InvalidJob, Outage, Refused
from airflow_provider.job.identity import JobRef, Owner
from airflow_provider.job.layout import Roots, RunInfo
from airflow_provider.job.record import Record
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.status import Cancellation, JobStatus
from airflow_provider.packaging.snapshot import Snapshot

log = logging.getLogger(__name__)

# How long the end of a log may lag behind the end of its workload, and how long if reading it fails.
LOG_LAG_SECONDS = 60.0
LOG_OUTAGE_SECONDS = 900.0
# A registry may be down for a while, so an obstacle counts when it is seen twice, this far apart.
OBSTACLE_SECONDS = 300.0
_OBSTACLE = re.compile(r"ImagePullBackOff|ErrImage(Never)?Pull|InvalidImageName|CreateContainerConfigError")


class CloudBackend(Backend):
    def __init__(self, platform: Platform, roots: Roots, mover: Mover, lost_after: timedelta) -> None:
        self._platform = platform
        self._roots = roots
        self._mover = mover
        self._library = library_of(platform.site)
        self._seen: dict[str, Workload] = {}
        self.lost_after = lost_after

    def describe(self) -> str:
        return f"{self._platform.describe(self._roots.root_dir)} {self._mover.describe()}"

    def check(self, spec: JobSpec) -> None:
        request.check_size(spec)
        if not self._prepared(spec).image:
            raise InvalidJob("image is missing, and a cloud job needs one. Set it here or on the connection.")
        # A checkpoint that is written beside the volumes would vanish with its pod.
        checkpoints = self._checkpoint_path(spec.checkpoint_dir or ".")
        try:
            self._platform.prepare(spec, checkpoints)
        except InvalidJob:
            raise InvalidJob(
                f"Checkpoints would go to {checkpoints}, which is on no shared and writable volume. "
                "Mount one there, or change checkpoint_dir or the connection's checkpoint_root."
            ) from None

    def ship_code(
        self, snapshot: Snapshot, spec: JobSpec, owner: Owner, announce: Callable[[Upload], None]
    ) -> Upload | None:
        spec = self._platform.prepare(spec, self._roots.root_dir, is_mover=True)
        return self._mover.ship(snapshot, spec, owner, names.upload_name(owner), announce)

    def finish_upload(self, upload: Upload) -> bool:
        return self._mover.finish(upload)

    def new_run_dir(self, owner: Owner) -> str:
        return self._run_dir(names.job_name(owner))

    def checkpoint_dir(self, owner: Owner, chosen: str | None) -> str:
        return self._checkpoint_path(chosen or owner.checkpoint_path)

    def submit(self, submission: Submission) -> str:
        name, digest = JobRef(submission.run_dir).name, submission.info.code_digest
        if existing := self._existing(name, submission.info.owner):
            return existing.id
        if digest and not self._mover.has(digest):
            raise CodeGone("The job's code is not on the volume.")
        submission = replace(submission, spec=self._prepared(submission.spec))
        files = request.job_files(submission, self._platform)
        show_scripts(submission, files)
        values = submission.secret_values
        held = {
            **submission.spec.platform_secrets,
            **(self._platform.put_secrets(name, values) if values else {}),
        }
        try:
            workload = self._platform.create(request.job_request(submission, files, held))
        except Refused:
            if values:
                self._delete_secrets(name)
            raise
        if name in self._library.cancellations:
            self._platform.stop(workload)
            raise _cancelled(name)
        return workload.id

    def poll(self, jobs: Collection[JobRef]) -> Mapping[JobRef, JobStatus | None]:
        self._library.trim()
        uploads = [job for job in jobs if _is_upload(job)]
        statuses = dict(self._mover.poll(uploads)) if uploads else {}
        listed = self._list([job for job in jobs if job.run_dir and not _is_upload(job)])
        return {job: statuses[job] if job in statuses else self._status(job, listed) for job in jobs}

    def read_logs(self, ranges: Sequence[LogRange]) -> Sequence[LogChunk | None]:
        workloads = {each: workload for each in ranges if (workload := self._workload(each.job))}
        chunks = {}
        for each in sorted(workloads, key=lambda each: self._library.entry(workloads[each]).read_at):
            chunks[each] = self._chunk(each, workloads[each], is_urgent=len(ranges) == 1)
        return [chunks.get(each) for each in ranges]

    def cancel(self, job: JobRef, cancellation: Cancellation) -> None:
        if _is_upload(job):
            return self._mover.cancel(job)
        self._library.cancellations.setdefault(job.name, cancellation)
        for workload in self._workloads(job, self._list([job] if job.run_dir else [])):
            if workload.phase.is_live:
                # A log may go with its pod.
                self._library.entry(workload).catch_up(self._platform, workload)
                self._platform.stop(workload)
        if job.run_dir:
            # Its task may never come back to close the run.
            self._delete_secrets(job.name)
        return None

    def close_run(self, job: JobRef) -> Outputs:
        if _is_upload(job):
            self._mover.cancel(job)
            return Outputs()
        workload = self._workload(job) if job.run_dir else None
        if workload is None:
            return self._close(job, None, Story(job.name))
        entry = self._library.entry(workload)
        if entry.story.has_dropped(max(0, entry.story.size - LOG_TAIL_BYTES)):
            entry = Entry(Story(workload.name)) if workload.phase is not Phase.STOPPED else entry
        entry.catch_up(self._platform, workload)
        outputs = self._close(job, self._info(workload), entry.story)
        trouble = f"the platform did not give the job's log. {entry.error or ''}".strip()
        return outputs if entry.is_settled else replace(outputs, result=b"", trouble=trouble)

    def inventory(self) -> Inventory:
        live = [
            workload for workload in self._platform.list(names.JOB, history=False) if workload.phase.is_live
        ]
        # An ended run is open for as long as the platform holds its secrets.
        ended = set(self._platform.runs_with_secrets()) - {workload.name for workload in live}
        unclosed = [
            each for name in ended if name.startswith(names.JOB) for each in self._platform.list(name)
        ]
        runs = [
            StoredRun(JobRef(self._run_dir(each.name), each.id), self._info(each), timedelta(0), False)
            for each in (*live, *unclosed)
        ]
        uploads = [
            StoredRun(upload, RunInfo(owner, 0, ""), timedelta(0), False)
            for upload, owner in self._mover.live_uploads().items()
        ]
        return Inventory([*runs, *uploads], [])

    def remove(self, removal: Removal) -> int:
        raise InvalidJob(
            "CleanRunsOperator cannot reach a cloud's volume. Run it where the volume is mounted at the same "
            "path, with a gpujobs_local connection that has the same root_dir."
        )

    def _prepared(self, spec: JobSpec) -> JobSpec:
        return self._platform.prepare(spec, self._roots.root_dir)

    def _checkpoint_path(self, path: str) -> str:
        if path.startswith("~"):
            raise InvalidJob("checkpoint_dir cannot start with ~ on a cloud, where a pod's home is not kept.")
        root = self._roots.checkpoint_root or f"{self._roots.root_dir}/checkpoints"
        return posixpath.normpath(posixpath.join(root, path))

    def _run_dir(self, name: str) -> str:
        return f"{self._roots.root_dir}/runs/{name}"

    def _info(self, workload: Workload) -> RunInfo | None:
        return parse_info(base64.b64decode(self._platform.variables(workload).get(request.RUN_INFO, "")))

    def _existing(self, name: str, owner: Owner) -> Workload | None:
        """This run's workload, if it has one. Raises if another run of its task stands in the way."""
        siblings = sorted(
            self._platform.list(names.task_prefix(name)), key=lambda each: each.name, reverse=True
        )
        if own := next((workload for workload in siblings if workload.name == name), None):
            return own
        if name in self._library.cancellations:
            raise _cancelled(name)
        for workload in siblings:
            is_in_the_way = workload.name > name or workload.phase.is_live
            if is_in_the_way and (info := self._info(workload)) and info.owner == owner:
                if workload.name > name:
                    raise _cancelled(name)
                raise PredecessorOpen(JobRef(self._run_dir(workload.name), workload.id))
        return None

    def _list(self, jobs: Sequence[JobRef]) -> Mapping[str, Sequence[Workload]]:
        listed: defaultdict[str, list[Workload]] = defaultdict(list)
        if jobs:
            prefix = os.path.commonprefix([job.name for job in jobs])  # noqa: RUF071 - these are not paths
            for workload in self._platform.list(prefix, history=len(jobs) == 1):
                listed[workload.name].append(workload)
        # One more call for each job that has just ended, whose log must be read anyway.
        for job in jobs:
            if len(jobs) > 1 and job.job_id not in [workload.id for workload in listed[job.name]]:
                listed[job.name] = list(self._platform.list(job.name))
        return listed

    def _workloads(self, job: JobRef, listed: Mapping[str, Sequence[Workload]]) -> Sequence[Workload]:
        found = list(listed.get(job.name, ()))
        if job.job_id and job.job_id not in (workload.id for workload in found):
            found += filter(None, [self._platform.get(job.job_id)])
        return found

    def _workload(self, job: JobRef) -> Workload | None:
        if job.name not in self._seen:
            self.poll([job])
        return self._seen.get(job.name)

    def _owner_among(self, workloads: Sequence[Workload]) -> Workload:
        """Of duplicates, the one that claimed the run. The others would only leave, so they are stopped."""
        if len(workloads) == 1:
            return workloads[0]
        for workload in workloads:
            entry = self._library.entry(workload)
            if not entry.story.has_begun and workload.phase is not Phase.WAITING:
                entry.catch_up(self._platform, workload)
        stories = {workload: self._library.entry(workload).story for workload in workloads}
        owner = max(
            workloads,
            key=lambda each: (stories[each].has_begun, each.phase.is_live, not stories[each].is_duplicate),
        )
        for workload in workloads:
            if stories[owner].has_begun and workload != owner and workload.phase.is_live:
                self._platform.stop(workload)
        return owner

    def _status(self, job: JobRef, listed: Mapping[str, Sequence[Workload]]) -> JobStatus | None:
        cancellation = self._library.cancellations.get(job.name)
        workloads = self._workloads(job, listed)
        if not workloads and job.job_id and cancellation:
            workloads = [Workload(job.job_id, job.name, Phase.STOPPED)]
        if not workloads:
            return replace(Record().outcome(), job_id=job.job_id) if job.job_id else None
        self._seen[job.name] = workload = self._owner_among(workloads)
        entry = self._library.entry(workload)
        if workload.phase.is_live:
            entry.ended_at, entry.is_settled = None, False
            status = self._with_obstacle(verdict.live_status(workload, entry.story), workload, entry)
        elif job.run_dir and self._awaits_log(workload, entry):
            status = verdict.live_status(workload, entry.story)
        else:
            status = verdict.final_status(
                workload, entry.story, cancellation, lambda: self._platform.explain(workload)
            )
        return replace(status, cancellation=cancellation)

    def _with_obstacle(self, status: JobStatus, workload: Workload, entry: Entry) -> JobStatus:
        """A pod that cannot get its image or a secret holds its GPUs, and never reaches its time limit."""
        if workload.phase is not Phase.WAITING:
            entry.obstacle, entry.asked_at = "", time.monotonic()
        elif time.monotonic() - entry.asked_at >= OBSTACLE_SECONDS and self._library.may_read():
            words = f"{workload.message} {self._platform.explain(workload).reason}".strip()
            was_blocked, entry.obstacle = entry.obstacle, words if _OBSTACLE.search(words) else ""
            if was_blocked and entry.obstacle:
                return replace(status, reason=entry.obstacle, never_starts=True)
            entry.asked_at = time.monotonic()
        return status

    def _awaits_log(self, workload: Workload, entry: Entry) -> bool:
        entry.catch_up(self._platform, workload)
        entry.ended_at = entry.ended_at or time.monotonic()
        patience = LOG_OUTAGE_SECONDS if isinstance(entry.error, Outage) else LOG_LAG_SECONDS
        is_settled = entry.is_settled or workload.phase is Phase.STOPPED
        return not is_settled and time.monotonic() - entry.ended_at < patience

    def _chunk(self, wanted: LogRange, workload: Workload, is_urgent: bool) -> LogChunk | None:
        entry = self._library.entry(workload)
        if entry.story.has_dropped(wanted.offset):
            entry.start_over()
        seen_before = entry.story.last_seen_at
        if not (entry.is_settled or entry.story.size > wanted.offset + wanted.limit > wanted.offset):
            if not (self._library.may_read() or is_urgent):
                return None
            entry.catch_up(self._platform, workload)
        # A pod that replaced another may not have told all again yet.
        if entry.error or entry.story.size < wanted.offset:
            return None
        chunk = entry.story.chunk(wanted.offset if wanted.limit else entry.story.size, wanted.limit)
        return replace(chunk, is_current=entry.story.last_seen_at > seen_before)

    def _delete_secrets(self, name: str) -> None:
        try:
            self._platform.delete_secrets(name)
        except Refused as error:
            log.warning("If the platform holds secrets named %s, delete them by hand. %s", name, error)

    def _close(self, job: JobRef, info: RunInfo | None, story: Story) -> Outputs:
        if job.run_dir and (info is None or info.secret_keys):
            self._delete_secrets(job.name)
        if info and info.code_digest and story.record.events.keys() & {"code_gone", "damaged_code"}:
            self._mover.forget(info.code_digest)
        return Outputs(story.result, story.last_output(LOG_TAIL_BYTES), info)


def _is_upload(job: JobRef) -> bool:
    return job.run_dir is not None and job.name.startswith(names.MOVER)


def _cancelled(name: str) -> GpuJobsError:
    return GpuJobsError(f"{name} was cancelled while it was being submitted.")
