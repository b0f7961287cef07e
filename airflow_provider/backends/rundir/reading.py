"""Scripts that read many run directories in one call, and the parsers of their answers."""

import base64
from collections.abc import Iterable, Sequence

from airflow_provider.backends.base import LogChunk
from airflow_provider.job.record import Record, parse_record

# Only builtins run for each job. Paths come on standard input, each ended by NUL.
READ_RECORDS = r"""
while IFS= read -rd '' run; do
    for name in submitted cancelled record; do
        text=''
        IFS= read -rd '' text 2>/dev/null <"$run/state/$name"
        printf '%s\0' "$text"
    done
done
"""

# One stat for all logs, and a reader only for those that grew.
READ_LOGS = r"""
logs=() offsets=() limits=()
while IFS=' ' read -r offset limit && IFS= read -rd '' log; do
    logs+=("$log") offsets+=("$offset") limits+=("$limit")
done
declare -A sizes
while IFS= read -rd '' entry; do
    sizes[${entry#* }]=${entry%% *}
done < <(printf '%s\0' "${logs[@]}" | xargs -0 stat --printf '%s %n\0' -- 2>/dev/null)
for i in "${!logs[@]}"; do
    size=${sizes[${logs[i]}]:-0}
    printf '%s ' "$size"
    if (( limits[i] > 0 && (size > offsets[i] || ${#logs[@]} == 1) )); then
        dd if="${logs[i]}" bs=64K iflag=skip_bytes,count_bytes skip="${offsets[i]}" count="${limits[i]}" \
            2>/dev/null | base64 -w0
    fi
    echo
done
"""


def path_list(paths: Iterable[str]) -> list[bytes]:
    return ["".join(f"{path}\0" for path in paths).encode(errors="surrogateescape")]


def parse_records(answer: bytes) -> list[Record]:
    texts = answer.decode(errors="replace").split("\0")
    return [parse_record(*texts[start : start + 3]) for start in range(0, len(texts) - 1, 3)]


def parse_chunks(answer: bytes, offsets: Sequence[int]) -> list[LogChunk]:
    chunks = []
    for line, offset in zip(answer.splitlines(), offsets, strict=True):
        size, _, encoded = line.partition(b" ")
        data = base64.b64decode(encoded)
        # The log may have grown since its size was read, and NFS may tell an old size.
        chunks.append(LogChunk(data, max(int(size), offset + len(data) if data else 0)))
    return chunks
