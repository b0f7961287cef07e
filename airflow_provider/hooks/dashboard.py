"""A connection's `dashboard_url`: where a site shows a job."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from airflow_provider.job.errors import InvalidJob

FIELDS = ("job_id", "name", "dag_id", "task_id")


def dashboard_url(template: str, values: Mapping[str, str]) -> str:
    if not re.match(r"https?://", template, re.IGNORECASE):
        raise InvalidJob("The connection's dashboard_url must start with https:// or http://.")

    def fill(field: re.Match[str]) -> str:
        if field[1].lower() not in FIELDS:
            known = ", ".join(f"{{{name}}}" for name in FIELDS)
            raise InvalidJob(f"The connection's dashboard_url holds {field[0]}. It can hold {known}.")
        return quote(values[field[1].lower()], safe="")

    return re.sub(r"\{\{? *(\w+) *\}\}?", fill, template)
