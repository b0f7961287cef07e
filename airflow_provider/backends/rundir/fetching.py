"""Read a job's small output files by pattern, in one call."""

import base64
import os
from collections.abc import Sequence

from airflow_provider.backends.base import FetchedFile, FileQuery
from airflow_provider.backends.rundir.reading import path_list
from airflow_provider.backends.shell.base import Shell
from airflow_provider.job.outputs import MAX_FETCHED_BYTES, MAX_FETCHED_FILES

# A file that would pass a limit is named, with "-" for its contents.
_READ_FILES = rf"""
shopt -s nullglob globstar
number=0 count=0 room={MAX_FETCHED_BYTES}
while IFS= read -rd '' directory && IFS= read -rd '' glob; do
    if cd -- "$directory" 2>/dev/null; then
        IFS=
        for file in $glob; do
            [[ -f $file ]] || continue
            printf '%s\0' "$number" "$file"
            if (( count < {MAX_FETCHED_FILES} )) && size=$(wc -c <"./$file") && (( size <= room )); then
                count=$(( count + 1 )) room=$(( room - size ))
                head -c "$size" "./$file" | base64 -w0
            else
                printf -
            fi
            printf '\0'
        done
    fi
    number=$(( number + 1 ))
done
"""


def read_files(shell: Shell, queries: Sequence[FileQuery]) -> list[FetchedFile]:
    payload = path_list(word for query in queries for word in (query.directory, query.glob))
    fields = shell.check(_READ_FILES, payload, doing="read the job's output files").split(b"\0")
    return [
        FetchedFile(queries[int(number)], os.fsdecode(name), None if data == b"-" else base64.b64decode(data))
        for number, name, data in zip(fields[::3], fields[1::3], fields[2::3], strict=False)
    ]
