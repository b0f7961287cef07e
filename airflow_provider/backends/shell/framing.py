"""What goes to bash and what comes back, as bytes. No I/O."""

import secrets
from dataclasses import dataclass

from airflow_provider.job.errors import InvalidJob

_QUOTE_LIMIT = 2000

# Bash parses a whole `{ ...; }` before it runs any of it, and `read -N` fails on short input, so nothing
# runs unless the script arrived whole. Neither reads ahead, which leaves the payload to the script.
# The markers are joined by printf, so that a terminal that echoes this text cannot fake them.
_LOADER = (
    "{ set +aeuvx; "
    "_gpujobs_read() { local LC_ALL=C; IFS= read -r -N %(size)d _gpujobs_script; }; "
    "_gpujobs_read || exit 1; "
    '[ -n "$HOME" ] || { unset HOME; export HOME=~; }; '
    "printf '%%s:begin%%s\\0' %(marker)s \"$HOME\"; "
    "printf '%%s:begin' %(marker)s >&2; "
    '( eval "$_gpujobs_script" ); '
    "printf '%%03d%%s:end' $? %(marker)s; "
    "printf '%%s:end' %(marker)s >&2; "
    "exit 0; }\n"
)


@dataclass(frozen=True)
class Reply:
    """What a script printed, and nothing that a banner or a start-up file did."""

    exit_code: int
    stdout: bytes
    stderr: str


class _Stream:
    """One output stream: noise, a begin marker, the script's output, an end marker, noise."""

    def __init__(self, marker: bytes) -> None:
        self._marker = marker
        self._begin = marker + b":begin"
        self._end = marker + b":end"
        self._data = bytearray()
        self.ended = False

    def feed(self, data: bytes) -> None:
        if self.ended:
            return
        unsearched = max(0, len(self._data) - len(self._end))
        self._data += data
        end = self._data.find(self._end, unsearched)
        if end >= 0:
            del self._data[end:]
            self.ended = True

    def body(self) -> bytes:
        return bytes(self._data).partition(self._begin)[2]

    def noise(self) -> bytes:
        # Cut at the bare marker: past it lies either the body or an echo of the script and its secrets.
        return bytes(self._data).partition(self._marker)[0]

    def echoed(self) -> bool:
        return self._marker in self._data.partition(self._begin)[0]


class Frame:
    """One call: wraps its script, then picks the reply out of whatever else is printed."""

    def __init__(self) -> None:
        self._marker = secrets.token_hex(16)
        self._stdout = _Stream(self._marker.encode())
        self._stderr = _Stream(self._marker.encode())

    def request(self, script: str) -> bytes:
        if "\0" in script:
            raise InvalidJob("A value holds a NUL character, which a shell cannot carry. Remove it.")
        body = script.encode("utf-8", "surrogateescape") + b"\n"
        return (_LOADER % {"size": len(body), "marker": self._marker}).encode() + body

    def feed(self, stdout: bytes, stderr: bytes) -> None:
        self._stdout.feed(stdout)
        self._stderr.feed(stderr)

    @property
    def complete(self) -> bool:
        return self._stdout.ended and self._stderr.ended

    def reply(self) -> tuple[Reply, str]:
        """The reply of a complete frame, and the remote $HOME."""
        home, _, body = self._stdout.body().partition(b"\0")
        reply = Reply(int(body[-3:]), body[:-3], self._stderr.body().decode("utf-8", "replace"))
        return reply, home.decode("utf-8", "surrogateescape")

    def printed(self) -> str:
        """The last of what came back, to explain a frame that is not complete."""
        parts = [self._stdout.noise(), self._stderr.noise()]
        if not (self._stdout.echoed() or self._stderr.echoed()):
            parts += [self._stdout.body().partition(b"\0")[2], self._stderr.body()]
        texts = (part[-_QUOTE_LIMIT:].decode("utf-8", "replace").strip() for part in parts)
        return "\n".join(text for text in texts if text)
