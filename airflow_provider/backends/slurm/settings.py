"""What a connection says about its cluster, beside how to reach it."""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class SlurmSettings:
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    clusters: str | None = None
    login_setup: str = ""
    lost_after: timedelta = timedelta(minutes=5)
