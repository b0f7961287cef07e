"""One `code` for a group whose members have several."""

from collections.abc import Mapping

from airflow_provider.job.errors import InvalidJob
from airflow_provider.packaging.sources import Code, Source
from airflow_provider.packaging.staged import StagedCode


def combine(codes: Mapping[str, Code | StagedCode | None]) -> tuple[Code | StagedCode | None, dict[str, str]]:
    """The code of all members, and the sub-directory of each. Those with the same code share one."""
    directories = {name: next(n for n in codes if codes[n] == code) for name, code in codes.items()}
    if len(set(directories.values())) == 1:
        return next(iter(codes.values())), dict.fromkeys(codes, "")
    sources: dict[str, Source] = {}
    for name, code in codes.items():
        if isinstance(code, StagedCode):
            raise InvalidJob(
                "The output of a StageCodeOperator must be the code of all members. "
                "Stage a dict of sub-directories, and give it to the group."
            )
        parts = code if isinstance(code, Mapping) else {"": code} if code else {}
        sources |= {f"{directories[name]}/{path}".rstrip("/"): source for path, source in parts.items()}
    return sources, directories
