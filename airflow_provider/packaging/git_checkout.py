"""A repository that is already on the worker: where it starts, and what in it is not committed."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from airflow_provider.job.errors import InvalidJob
from airflow_provider.packaging.git_repository import Repository
from airflow_provider.packaging.local_files import LocalFile, walk
from airflow_provider.packaging.patterns import Selection


def open_checkout(field: str, path: Path) -> tuple[Repository, str]:
    """Return the repository that holds `path`, and the sub-tree that `path` is."""
    if not path.is_dir():
        raise InvalidJob(f"{field} is the file {str(path)!r}. Name its directory, or use LocalCode.")
    nearest = Repository(path, has_work_tree=True)
    answer = nearest.ask("rev-parse", "--is-inside-work-tree", "--show-prefix")
    if "not a git repository" in answer.complaint:
        raise InvalidJob(
            f"{field} is {str(path)!r}, which has no .git, nor has any directory above it. Airflow removes "
            ".git from each version of a git DAG bundle: there, use LocalCode, which ships that version's "
            "files, or give the repository's URL."
        )
    if not answer.ok:
        raise InvalidJob(f"{field} is {str(path)!r}, which git will not read: {answer.complaint}")
    inside, _, prefix = answer.output.removesuffix("\n").partition("\n")
    if inside != "true":
        return Repository(Path(nearest.run("rev-parse", "--absolute-git-dir").removesuffix("\n"))), ""
    top = path.parents[prefix.count("/") - 1] if prefix else path
    return Repository(top, has_work_tree=True), prefix.removesuffix("/")


def untracked_files(
    repository: Repository, subpath: str, patterns: Sequence[str], committed: Collection[str]
) -> Iterator[LocalFile]:
    """Ignored files count too: build products are what `include` is for."""
    top = repository.directory / subpath
    if not top.is_dir():
        return
    tracked = set(Repository(top, has_work_tree=True).records("ls-files", "--recurse-submodules"))
    for file in walk(top, Selection(patterns)):
        if file.path not in tracked and file.path not in committed:
            yield file


def uncommitted_paths(repository: Repository, subpath: str, submodules: bool) -> list[str]:
    """Return the changed and the new files under `subpath`, relative to it."""
    options = ["--porcelain", "--no-renames", "--untracked-files=all"]
    if not submodules:
        options.append("--ignore-submodules=all")
    records = repository.records("status", *options, "--", subpath or ".")
    start = len("?? ") + (len(subpath) + 1 if subpath else 0)
    ordinary = Selection()
    return [record[start:] for record in records if record[0] != "?" or ordinary.takes(record[start:])]
