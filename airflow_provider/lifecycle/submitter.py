"""Bring a new job into being: ship its code, save its token, submit it."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from airflow_provider.backends.base import Submission
from airflow_provider.job.arguments import parse_word
from airflow_provider.job.errors import CodeGone, InvalidJob, PermanentError, Refused
from airflow_provider.job.identity import JobRef
from airflow_provider.job.layout import RunInfo
from airflow_provider.job.status import JobStatus, State
from airflow_provider.lifecycle.order import Host, Order
from airflow_provider.lifecycle.state import TaskState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pin:
    digest: str | None = None
    commits: Mapping[str, str] = field(default_factory=dict)


class Submitter:
    def __init__(self, order: Order, host: Host) -> None:
        self._order = order
        self._host = host
        self._secret_values: Mapping[str, str] | None = None

    def plan(self, before: TaskState | None) -> TaskState:
        """Save the state of a new job. A retry keeps the code of the job before it; a clear does not."""
        order, host = self._order, self._host
        host.connect(order.conn_id).check(order.spec)
        self._secrets()
        if before and (before.generation, before.code_fingerprint) == (
            host.generation,
            order.code_fingerprint,
        ):
            return self._save(self._new_state(before, _pin_of(before)))
        return self._save(self._new_state(before, self._ship({})))

    def plan_resume(self, before: TaskState, gpu_hours: float) -> TaskState:
        state = self._new_state(before, _pin_of(before))
        return self._save(replace(state, resumes=before.resumes + 1, earlier_gpu_hours=gpu_hours))

    def submit(self, state: TaskState) -> TaskState:
        submission = Submission(self._order.spec, str(state.job.run_dir), state.info, self._secrets())
        try:
            job_id = self._submit_with_code(state, submission)
        except Refused as error:
            self._save(replace(state, ended=JobStatus(State.FAILED, reason=str(error)), reported=True))
            raise
        log.info("Submitted job %s. Its run directory is %s.", job_id, state.job.run_dir)
        return self._save(replace(state, job=replace(state.job, job_id=job_id)))

    def _submit_with_code(self, state: TaskState, submission: Submission) -> str:
        backend = self._host.connect(state.conn_id)
        try:
            return backend.submit(submission)
        except CodeGone:
            log.info("The job's code is no longer on the cluster, so it is sent again.")
        if self._ship(state.info.commits).digest != state.info.code_digest:
            raise PermanentError(
                "The code that this task started with is gone from the cluster, and its source has changed. "
                "Clear the task to run the new code."
            )
        return backend.submit(submission)

    def _new_state(self, before: TaskState | None, pin: _Pin) -> TaskState:
        order, host = self._order, self._host
        backend = host.connect(order.conn_id)
        owner = before.info.owner if before else host.owner()
        info = RunInfo(
            owner=owner,
            created_at=time.time(),
            checkpoint_dir=backend.checkpoint_dir(owner, order.spec.checkpoint_dir),
            detached=order.detached,
            code_digest=pin.digest,
            commits=dict(pin.commits),
            secret_keys=tuple(order.spec.variable_secrets.values()),
        )
        return TaskState(
            conn_id=order.conn_id,
            job=JobRef(backend.new_run_dir(owner)),
            info=info,
            try_number=host.try_number,
            generation=host.generation,
            fingerprint=order.fingerprint,
            code_fingerprint=order.code_fingerprint,
        )

    def _ship(self, commits: Mapping[str, str]) -> _Pin:
        if self._order.code is None:
            return _Pin()
        with self._host.snapshot(self._order.code, commits) as snapshot:
            self._host.connect(self._order.conn_id).ship_code(snapshot)
            return _Pin(snapshot.digest, snapshot.commits)

    def _secrets(self) -> Mapping[str, str]:
        if self._secret_values is None:
            self._secret_values = {
                name: self._secret(name, key) for name, key in self._order.spec.variable_secrets.items()
            }
        return self._secret_values

    def _secret(self, name: str, key: str) -> str:
        value = self._host.read_secret(key)
        if value is None:
            # The key is not quoted: someone may have put the secret itself there.
            raise InvalidJob(
                f"secrets[{name!r}] must be the key of an Airflow Variable, and there is no such."
            )
        return parse_word(f"The Variable for secrets[{name!r}]", value)

    def _save(self, state: TaskState) -> TaskState:
        self._host.save_state(state)
        return state


def _pin_of(state: TaskState) -> _Pin:
    return _Pin(state.info.code_digest, state.info.commits)
