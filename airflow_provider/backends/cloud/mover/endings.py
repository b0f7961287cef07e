"""Why a mover did not plainly succeed."""

import re
import time
from dataclasses import dataclass

from airflow_provider.backends.cloud.mover.script import INCOMPLETE, Report, read_report
from airflow_provider.backends.cloud.platform import Cause, Platform, Workload
from airflow_provider.job.errors import GpuJobsError, Refused

LOG_LAG_SECONDS = 30.0
_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Ending:
    name: str
    report: Report
    cause: Cause

    @property
    def is_success(self) -> bool:
        return self.report.exit_code == 0

    @property
    def lacks_objects(self) -> bool:
        if self.report.exit_code is None:
            return bool(re.search(rf"code\W+{INCOMPLETE}\b", self.cause.reason, re.IGNORECASE))
        return self.report.exit_code == INCOMPLETE

    @property
    def was_interrupted(self) -> bool:
        return self.cause.state is not None and self.cause.state.is_resumable

    def error(self) -> GpuJobsError:
        code = self.report.exit_code
        how = f"exit code {code}" if code is not None else self.cause.reason or "no reason was given"
        said = self.report.last_lines
        quote = f"Its last lines:\n{said}" if said else "It printed nothing. Check mover_image."
        return GpuJobsError(f"The data mover {self.name} failed ({how}). {quote}")


def ending_of(platform: Platform, mover: Workload) -> Ending:
    cause = platform.explain(mover)
    deadline = time.monotonic() + (0 if cause.state else LOG_LAG_SECONDS)
    while (report := read_report(_log(platform, mover))).exit_code is None and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
    return Ending(mover.name, report, cause)


def _log(platform: Platform, mover: Workload) -> bytes:
    try:
        pages = [platform.read_log(mover, None)]
        while not pages[-1].is_last:
            pages.append(platform.read_log(mover, pages[-1].cursor))
    except Refused as error:
        return f"Its log cannot be read: {error}".encode()
    return b"".join(page.text for page in pages)
