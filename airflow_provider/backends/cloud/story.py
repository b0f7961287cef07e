"""A job's story, as pod 0 prints it: the output of all nodes, and marked lines for us. A stored format."""

import base64
import binascii
from dataclasses import dataclass, field

from airflow_provider.backends.base import LogChunk
from airflow_provider.job.record import Record, parse_record
from airflow_provider.job.status import State

# Ends the name of the part that holds JOB_METRICS_FILE.
METRICS = ".metrics"


def marker(run_name: str) -> str:
    return f"gpujobs:{run_name} "


@dataclass
class Part:
    """What the job, or one member of it, has told. Holds the output from the last offset asked for."""

    result: bytes = b""
    tail: bytes = b""
    _start: int = 0
    _output: bytearray = field(default_factory=bytearray)

    @property
    def weight(self) -> int:
        return len(self._output) + len(self.result) + len(self.tail)

    @property
    def size(self) -> int:
        return self._start + len(self._output)

    def has_dropped(self, offset: int) -> bool:
        return offset < self._start

    def chunk(self, offset: int, limit: int) -> LogChunk:
        dropped = min(max(offset - self._start, 0), len(self._output))
        del self._output[:dropped]
        self._start += dropped
        return LogChunk(bytes(self._output[:limit]), self.size)

    def last_output(self, limit: int) -> bytes:
        return self.tail or bytes(self._output[-limit:])

    def add_line(self, line: bytes) -> None:
        self._output += line + b"\n"


@dataclass
class Story:
    run_name: str
    cursor: object | None = None
    has_begun: bool = False
    is_duplicate: bool = False
    is_complete: bool = False
    # Of a group's other workload: "alone" if the first never came, "interrupted" if it was stopped.
    why_it_left: str = ""
    last_seen_at: int = 0
    record: Record = field(default_factory=Record)
    # By member. The job's own has no name.
    parts: dict[str | None, Part] = field(default_factory=dict)

    @property
    def weight(self) -> int:
        return sum(part.weight for part in list(self.parts.values()))

    @property
    def has_succeeded(self) -> bool:
        return self.record.outcome().state is State.SUCCEEDED

    def part(self, member: str | None = None) -> Part:
        return self.parts.setdefault(member, Part())

    def take(self, text: bytes) -> None:
        mark = marker(self.run_name).encode()
        for line in text.split(b"\n")[:-1]:
            if line.startswith(mark):
                label, _, value = line.removeprefix(mark).partition(b" ")
                kind, _, member = label.strip().decode(errors="replace").partition("@")
                self._take_marked(kind, self.part(member or None), value if kind == "out" else value.strip())
            else:
                self.part().add_line(line)

    def _take_marked(self, kind: str, part: Part, value: bytes) -> None:
        match kind:
            case "begin":
                # A pod that replaces another tells all again, so offsets stay true.
                self.parts, self.has_begun, self.is_complete = {}, True, False
            case "duplicate":
                self.is_duplicate = self.is_complete = True
            case "alone" | "interrupted":
                self.why_it_left = kind
            case "alive" if value.isdigit() and len(value) < 20:
                self.last_seen_at = int(value)
            case "record":
                self.record = parse_record("", "", _decode(value).decode(errors="replace"))
            case "out":
                part.add_line(value)
            case "result":
                part.result += _decode(value)
            case "tail":
                part.tail += _decode(value)
            case "final":
                self.is_complete = True


def _decode(value: bytes) -> bytes:
    try:
        return base64.b64decode(value)
    except binascii.Error:
        return b""
