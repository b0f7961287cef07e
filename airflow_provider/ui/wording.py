"""Values as the pages write them."""

from datetime import UTC, datetime

from airflow_provider.lifecycle.history import PastJob
from airflow_provider.ui.records import ShownJob


def duration(seconds: float) -> str:
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours:.0f}h {minutes:02.0f}m"
    return f"{minutes:.0f}m {int(rest):02}s" if minutes else f"{rest // 1:.0f}s"


def moment(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):
        return "unknown"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def hours(value: float) -> str:
    return f"{value:,.3f}" if 0 < value < 0.1 else f"{value:,.2f}"


def state(shown: ShownJob) -> str:
    name = "queued" if shown.job.status.state == "pending" else shown.job.status.state.replace("_", " ")
    return f"Last seen {name}" if shown.is_stale else name.capitalize()


def turn(job: PastJob) -> str:
    if not job.try_number:
        return "Watched"
    return f"Try {job.try_number}" + (f", resume {job.resume}" if job.resume else "")


def is_web_address(url: str | None) -> bool:
    """Escaping does nothing against a `javascript:` link."""
    return (url or "").lower().startswith(("https://", "http://"))
