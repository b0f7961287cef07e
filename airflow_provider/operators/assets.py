"""Let a task's asset events carry its job's result."""

from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import Asset, Context
from airflow.sdk.definitions.asset import AssetRef


def attach_result(context: Context, outlets: Iterable[object], result: Mapping[str, Any]) -> None:
    """An array's elements are left out: thousands of them would go into every event."""
    extra = {key: value for key, value in result.items() if key != "elements"}
    for outlet in outlets:
        if isinstance(outlet, Asset | AssetRef):
            event = context["outlet_events"][outlet]
            event.extra = {**extra, **event.extra}
