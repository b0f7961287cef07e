"""Hide in a job's scripts and requests what Airflow hides in rendered templates."""

import json
from collections.abc import Mapping

from airflow.sdk.log import redact  # type: ignore[attr-defined]

from airflow_provider.job.spec import JobSpec
from airflow_provider.job.variables import shell_word

_QUOTED_QUOTE = "'\"'\"'"
_DEEPEST = 32


def masked(scripts: Mapping[str, str], spec: JobSpec) -> dict[str, str]:
    """`secrets` are in none of them, but a template may have put one into any argument."""
    return {
        name: _request(text) if name.startswith("request ") else _script(text, spec)
        for name, text in scripts.items()
    }


def _request(text: str) -> str:
    return json.dumps(redact(json.loads(text), max_depth=_DEEPEST), indent=2)


def _script(text: str, spec: JobSpec) -> str:
    for name, value in (item for part in spec.parts for item in part.env.items()):
        if redact(value, name) != value:
            text = text.replace(f"export {name}={shell_word(value)}", f"export {name}=***")
    # Quoting has changed a secret that holds a quote. There, the exact text gives way.
    exact, unquoted = (str(redact(each)) for each in (text, text.replace(_QUOTED_QUOTE, "'")))
    return unquoted if unquoted.count("***") > exact.count("***") else exact
