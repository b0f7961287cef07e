"""Copy a run's logs to the terminal: every byte, from wherever they start."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from airflow_provider.backends.base import Backend, LogRange
from airflow_provider.job.errors import InvalidJob, Outage
from airflow_provider.job.identity import JobRef
from airflow_provider.job.layout import RunInfo
from airflow_provider.job.values import MEGABYTE

_BYTES_PER_CALL = 8 * MEGABYTE
_FEWEST_BYTES = 4096
_TAIL_STEP = 64 * 1024
_SANDBOX_GROUP = {"main", "sandbox"}


@dataclass
class Log:
    job: JobRef
    member: str | None = None
    # Of a member or an element, where several logs are shown.
    label: str = ""
    offset: int = 0
    unfinished_line: bytes = b""


def logs_of(job: JobRef, info: RunInfo, member: str | None = None, element: int | None = None) -> list[Log]:
    """The run's own log holds what the scheduler said, also where members or elements have theirs."""
    members = [each.name for each in info.members]
    indices = info.array.submitted_indices if info.array else ()
    if member is not None and member not in members:
        known = f"Its members are {', '.join(members)}." if members else "It is no group."
        raise InvalidJob(f"Job {job.job_id} has no member {member!r}. {known}")
    if element is not None and element not in indices:
        known = f"It ran {info.array.submitted}." if info.array else "It is no array."
        raise InvalidJob(f"Job {job.job_id} has no element {element}. {known}")
    if element is not None:
        return [Log(_element(job, element))]
    if member or set(members) == _SANDBOX_GROUP:
        return [Log(job, member or "main")]
    parts = [Log(job, name, name) for name in members]
    return [Log(job), *parts, *(Log(_element(job, index), label=str(index)) for index in indices)]


def _element(job: JobRef, index: int) -> JobRef:
    return JobRef(f"{job.run_dir}/elements/{index}")


class LogCopier:
    def __init__(
        self, backend: Backend, logs: Sequence[Log], stream: BinaryIO, as_json: bool = False
    ) -> None:
        self._backend = backend
        self._logs = logs
        self._stream = stream
        self._format: Callable[[str, bytes], bytes] | None = (
            _as_json if as_json else _labelled if len(logs) > 1 else None
        )

    def skip_to_last(self, lines: int) -> None:
        """Reads the ends of all logs together, and further back only in those that need it."""
        sizes = self._read([LogRange(log.job, 0, 0, log.member) for log in self._logs])
        left = [(log, size) for log, (_, size) in zip(self._logs, sizes, strict=True)]
        step = max(_FEWEST_BYTES, min(_TAIL_STEP, _BYTES_PER_CALL // len(left)))
        while left:
            ranges = [
                LogRange(log.job, max(0, size - step), min(step, size), log.member) for log, size in left
            ]
            asked, left = left, []
            for (log, size), wanted, (data, _) in zip(asked, ranges, self._read(ranges), strict=True):
                before, *last = data.removesuffix(b"\n").rsplit(b"\n", lines)
                if len(last) == lines:
                    log.offset = min(size, wanted.offset + len(before) + 1)
                elif wanted.offset:
                    left.append((log, size))
            step *= 4

    def catch_up(self) -> None:
        """As far as the logs reach now, however fast they grow."""
        behind: list[tuple[Log, int | None]] = [(log, None) for log in self._logs]
        while behind:
            share = max(_FEWEST_BYTES, min(MEGABYTE, _BYTES_PER_CALL // len(behind)))
            chunks = self._read([LogRange(log.job, log.offset, share, log.member) for log, _ in behind])
            asked, behind = behind, []
            for (log, goal), (data, size) in zip(asked, chunks, strict=True):
                was_emptied = 0 < size < log.offset
                log.offset = 0 if was_emptied else log.offset + len(data)
                self._write(log, data)
                if (data or was_emptied) and log.offset < (goal or size):
                    behind.append((log, goal or size))

    def finish(self) -> None:
        self.catch_up()
        for log in self._logs:
            if log.unfinished_line:
                self._write(log, b"\n")

    def _read(self, ranges: Sequence[LogRange]) -> list[tuple[bytes, int]]:
        chunks = self._backend.read_logs(ranges)
        if None in chunks:
            raise Outage("The platform does not give the job's log now.")
        return [(chunk.data, chunk.size) for chunk in chunks if chunk]

    def _write(self, log: Log, data: bytes) -> None:
        if self._format:
            *lines, log.unfinished_line = (log.unfinished_line + data).split(b"\n")
            if len(log.unfinished_line) > MEGABYTE:
                lines, log.unfinished_line = [*lines, log.unfinished_line], b""
            data = b"".join(self._format(log.label, line) + b"\n" for line in lines)
        self._stream.write(data)
        self._stream.flush()


def _labelled(label: str, line: bytes) -> bytes:
    return f"[{label}] ".encode() + line if label else line


def _as_json(label: str, line: bytes) -> bytes:
    return json.dumps({"part": label or None, "line": line.decode(errors="replace")}).encode()
