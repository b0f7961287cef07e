"""Tell this Airflow from others that share a cluster account."""

import hashlib
import time

from airflow.sdk import Variable, conf, get_current_context

from airflow_provider.hooks.variables import read_variable

VARIABLE = "gpujobs_deployment"
_RACE_SECONDS = 2


def deployment_id() -> str:
    if configured := conf.get("gpujobs", "deployment", fallback=None):
        return configured.strip()
    if (stored := read_variable(VARIABLE)) is not None:
        return stored
    description = "Marks this Airflow's GPU jobs. A copy of this database must get another value."
    Variable.set(VARIABLE, _draw(), description=description)
    # Variables have no compare-and-set. Tasks of different runs that raced all take the last write.
    time.sleep(_RACE_SECONDS)
    return str(Variable.get(VARIABLE))


def _draw() -> str:
    """The same for all tasks of a DAG run, so that the slowest of many cannot overwrite what the rest use."""
    context = get_current_context()
    # The version's id is random. A copy of the database shares it, but not the start of a later run.
    seed = f"{context['ti'].dag_version_id} {context['dag_run'].start_date}"
    return hashlib.sha256(seed.encode()).hexdigest()[:16]
