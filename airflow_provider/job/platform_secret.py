"""A secret that a cloud holds, named in `secrets`."""

from collections.abc import Mapping
from dataclasses import dataclass

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.variables import parse_plain_line


@dataclass(frozen=True)
class PlatformSecret:
    """A secret by the platform's own name, and on Run:ai one of its keys."""

    name: str
    key: str | None = None


def parse_platform_secret(field: str, value: Mapping[object, object]) -> PlatformSecret:
    parts = {name: parse_plain_line(field, text).strip() for name, text in value.items()}
    if not parts.get("name") or not parts.keys() <= {"name", "key"}:
        raise InvalidJob(
            f"{field} must be a Variable's key, or a platform's secret as {{'name': ..., 'key': ...}}."
        )
    return PlatformSecret(parts["name"], parts.get("key") or None)
