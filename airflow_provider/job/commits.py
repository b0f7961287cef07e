"""The commits that a job's code came from, by sub-directory."""

from collections.abc import Mapping


def main_commit(commits: Mapping[str, str]) -> str | None:
    """The commit of the top directory, else of the first sub-directory that came from git."""
    return commits[min(commits)] if commits else None
