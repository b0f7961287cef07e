"""The `airflow` command, having imported what each process that it forks would import anew.

The provider is left out, so that tasks load it as they do in production.
"""

import importlib
import sys

from airflow.__main__ import main

PRELOAD = (
    "paramiko",
    "airflow.dag_processing.dagbag",
    "airflow.providers.standard.decorators.python",
    "airflow.sdk.execution_time.supervisor",
    "airflow.sdk.execution_time.task_runner",
)

if __name__ == "__main__":
    if sys.argv[1] in ("scheduler", "dag-processor"):
        for module in PRELOAD:
            importlib.import_module(module)
    main()
