"""Bring a job's small output files back, as `fetch` asks."""

import logging
import posixpath
from collections.abc import Callable, Sequence

from airflow_provider.backends.base import Backend, FileQuery
from airflow_provider.job.outputs import MAX_FETCHED_BYTES, MAX_FETCHED_FILES, FilePattern
from airflow_provider.job.result import JobResult
from airflow_provider.job.values import MEGABYTE
from airflow_provider.packaging.wording import show_paths

log = logging.getLogger(__name__)

# Takes a relative name and the contents, and returns where they went.
Save = Callable[[str, bytes], str]


def fetch(backend: Backend, patterns: Sequence[FilePattern], result: JobResult, save: Save) -> list[str]:
    """The files of a member or an element go to a directory of its name or index."""
    elements = {str(element["index"]): element for element in result.get("elements", ())}
    parts = {**result.get("members", {}), **elements} or {"": result}
    # The elements of one run share their working directory.
    of_runs = {posixpath.dirname(str(element["run_dir"])): element for element in elements.values()}
    # A later run's file is the one to keep.
    sharing: list[JobResult] = sorted(of_runs.values(), key=lambda element: -(element["attempt"] or 0))
    queries: dict[FileQuery, FilePattern] = {}
    for pattern in patterns:
        is_shared = pattern.start == "" or bool(elements and pattern.start == "JOB_CODE_DIR")
        owners = [("", each) for each in sharing or [result]] if is_shared else list(parts.items())
        queries |= {
            FileQuery(_directory(pattern, part), pattern.glob, name): pattern for name, part in owners
        }
    files = backend.read_files(list(queries))
    for pattern in set(patterns) - {queries[file.query] for file in files}:
        log.warning("No file matches %s in fetch.", posixpath.normpath(f"{pattern.directory}/{pattern.glob}"))
    if too_much := [file.name for file in files if file.data is None]:
        limits = f"{MAX_FETCHED_BYTES // MEGABYTE} MB in {MAX_FETCHED_FILES:,} files"
        log.warning("Left out, as unreadable or as fetch takes at most %s: %s", limits, show_paths(too_much))
    contents: dict[str, bytes] = {}
    for file in files:
        name = posixpath.join(file.query.folder, file.name)
        if file.data is not None and contents.setdefault(name, file.data) != file.data:
            log.warning("Two patterns of fetch match different files named %s. The first is kept.", name)
    return [save(name, data) for name, data in contents.items()]


def _directory(pattern: FilePattern, part: JobResult) -> str:
    starts = {
        "JOB_CODE_DIR": f"{part['run_dir']}/code/",
        "JOB_RUN_DIR": f"{part['run_dir']}/",
        "JOB_CHECKPOINT_DIR": f"{part['checkpoint_dir']}/",
    }
    return starts.get(pattern.start, "") + pattern.directory
