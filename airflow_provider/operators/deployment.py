"""Tell this Airflow from others that share a cluster account."""

import secrets
import time

from airflow.sdk import Variable, conf

VARIABLE = "gpujobs_deployment"
_RACE_SECONDS = 2


def deployment_id() -> str:
    if configured := conf.get("gpujobs", "deployment", fallback=None):
        return configured.strip()
    if (stored := Variable.get(VARIABLE, default=None)) is not None:
        return str(stored)
    description = "Marks this Airflow's GPU jobs. A copy of this database must get another value."
    Variable.set(VARIABLE, secrets.token_hex(8), description=description)
    # Variables have no compare-and-set. Tasks that raced to be the first all take the last write.
    time.sleep(_RACE_SECONDS)
    return str(Variable.get(VARIABLE))
