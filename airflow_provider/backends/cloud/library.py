"""What this process has read of one site's logs. Each read is a call, so all jobs share one budget."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from airflow_provider.backends.cloud.platform import Phase, Platform, Workload
from airflow_provider.backends.cloud.story import Story
from airflow_provider.job.errors import GpuJobsError
from airflow_provider.job.status import Cancellation
from airflow_provider.job.values import MEGABYTE

READS_PER_SECOND = 5
MOST_READS_AT_ONCE = 100
_MOST_BYTES = 64 * MEGABYTE
_MOST_ENTRIES = 20_000


@dataclass
class Entry:
    story: Story
    read_at: float = 0.0
    error: GpuJobsError | None = None
    ended_at: float | None = None
    # The story's last line was read after its workload ended. An earlier one may be of a start before.
    is_settled: bool = False
    # The last read brought a new sign of life, so the log does not lag.
    has_fresh_news: bool = False
    # Why its pods cannot start, and when that was last asked.
    obstacle: str = ""
    asked_at: float = field(default_factory=time.monotonic)
    # A group's other workloads, as they were last seen.
    siblings: Sequence[Workload] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def catch_up(self, platform: Platform, workload: Workload) -> None:
        """A log that cannot be read says nothing about the job, so the error is kept and not raised."""
        with self.lock:
            if self.is_settled and not workload.phase.is_live:
                return
            self.read_at, self.error, seen_before = time.monotonic(), None, self.story.last_seen_at
            try:
                self._read(platform, workload)
            except GpuJobsError as error:
                self.error = error
            self.has_fresh_news = self.story.last_seen_at > seen_before
            is_stale = workload.phase is Phase.SUCCEEDED and not self.story.has_succeeded
            self.is_settled = self.story.is_complete and not workload.phase.is_live and not is_stale

    def start_over(self) -> None:
        self.story, self.is_settled = Story(self.story.run_name), False

    def _read(self, platform: Platform, workload: Workload) -> None:
        while True:
            page = platform.read_log(workload, self.story.cursor)
            self.story.take(page.text)
            self.story.cursor = page.cursor
            if page.is_last:
                return


class Library:
    def __init__(self) -> None:
        # Neither platform keeps a reason, so only the process that cancelled a job knows why.
        self.cancellations: dict[str, Cancellation] = {}
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._reads_left, self._counted_at = float(MOST_READS_AT_ONCE), time.monotonic()

    def entry(self, workload: Workload) -> Entry:
        with self._lock:
            if workload.id not in self._entries:
                self._entries[workload.id] = Entry(Story(workload.name))
            self._entries.move_to_end(workload.id)
            return self._entries[workload.id]

    def may_read(self) -> bool:
        with self._lock:
            now = time.monotonic()
            earned = (now - self._counted_at) * READS_PER_SECOND
            self._reads_left, self._counted_at = min(self._reads_left + earned, MOST_READS_AT_ONCE), now
            if self._reads_left < 1:
                return False
            self._reads_left -= 1
            return True

    def trim(self) -> None:
        """Forget the stories that were used longest ago. They can be read again."""
        with self._lock:
            weight = sum(entry.story.weight for entry in self._entries.values())
            while len(self._entries) > _MOST_ENTRIES or (weight > _MOST_BYTES and len(self._entries) > 1):
                story = self._entries.popitem(last=False)[1].story
                self.cancellations.pop(story.run_name, None)
                weight -= story.weight


@cache
def library_of(site: str) -> Library:
    return Library()
