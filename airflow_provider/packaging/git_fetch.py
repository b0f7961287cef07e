"""Bring one commit from a URL into the worker's cache."""

import fcntl
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from airflow_provider.job.errors import GpuJobsError, InvalidJob, Refused
from airflow_provider.packaging.cache import cache_path
from airflow_provider.packaging.git_login import GitLogin, login_environment, split_credentials
from airflow_provider.packaging.git_repository import Repository

log = logging.getLogger(__name__)

COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_FETCHED = "refs/gpujobs/fetched"
_FETCH = (
    *("-c", "gc.autoDetach=false", "-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=120"),
    *("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head"),
)
_NO_SUCH_REF = re.compile(r"couldn't find remote ref|not our ref|unadvertised object|invalid refspec")
_REFUSED = re.compile(
    r"Authentication failed|could not read (Username|Password)|returned error: 40[13]|Permission denied \("
    r"|Host key verification failed|certificate (problem|verification failed)"
)
_NO_SUCH_REPOSITORY = re.compile(
    r"repository (.* )?not found|not appear to be a git repo|could not be found|not exported"
    r"|transport '.*' not allowed|find remote helper|strange (host|path)name",
    re.IGNORECASE,
)


def fetch(field: str, url: str, ref: str, login: GitLogin) -> tuple[Repository, str | None]:
    """Return the cached repository, and the commit that `ref` names at `url` now, if any."""
    url, login = split_credentials(url, login)
    repository = Repository(cache_path("git", url), url=url)
    with _locked(repository):
        # A commit gets its own ref once all of it is here. That also keeps git from pruning it.
        if COMMIT_ID.fullmatch(ref) and (commit := repository.find_commit(f"refs/gpujobs/kept/{ref}")):
            return repository, commit
        log.info("Fetching %s from %s", ref, repository.name)
        with login_environment(url, login) as environment:
            commit = _Remote(field, url, repository, login, environment).find(ref)
        if commit:
            repository.run("update-ref", f"refs/gpujobs/kept/{commit}", commit)
    return repository, commit


@contextmanager
def _locked(repository: Repository) -> Iterator[None]:
    repository.directory.mkdir(exist_ok=True)
    with repository.directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # With our lock held, any lock of git's is left from a worker that was killed.
        for leftover in [*repository.directory.glob("*.lock"), *repository.directory.glob("refs/**/*.lock")]:
            leftover.unlink(missing_ok=True)
        repository.run("init", "--quiet", "--bare", "--template=")
        yield


@dataclass(frozen=True)
class _Remote:
    field: str
    url: str
    cache: Repository
    login: GitLogin
    environment: Mapping[str, str]

    def find(self, ref: str) -> str | None:
        name = re.split(r"[~^]", ref)[0]
        ancestry = ref.removeprefix(name)
        if self._fetch(f"+{name}:{_FETCHED}", history=bool(ancestry)):
            return self.cache.find_commit(_FETCHED + ancestry)
        # No server answers to a shortened commit id, and some not to a whole one.
        if re.fullmatch(r"[0-9a-fA-F]{4,64}", name):
            self._fetch("+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*", history=True)
            return self.cache.find_commit(ref)
        return None

    def _fetch(self, *refspecs: str, history: bool) -> bool:
        depth = ["--depth=1"]
        if history:
            depth = ["--unshallow"] if (self.cache.directory / "shallow").exists() else []
        answer = self.cache.ask(*_FETCH, *depth, "--", self.url, *refspecs, environment=self.environment)
        if answer.ok or _NO_SUCH_REF.search(answer.complaint):
            return answer.ok
        if not history and "does not support shallow" in answer.complaint:
            return self._fetch(*refspecs, history=True)
        raise self._explain(answer.complaint)

    def _explain(self, complaint: str) -> GpuJobsError:
        name, quote = self.cache.name, f"git said: {self.login.mask(complaint)}"
        if _REFUSED.search(complaint):
            return Refused(
                f"Could not log in to {name!r}. Set {self.field}.conn_id to a connection whose token or "
                f"key may read it, and check that the worker trusts the host. {quote}"
            )
        if _NO_SUCH_REPOSITORY.search(complaint):
            return InvalidJob(
                f"{self.field} needs {name!r}, where there is no repository, or none for this login. "
                f"Check the URL and conn_id. {quote}"
            )
        return GpuJobsError(f"Could not fetch {name!r}. {quote}")
