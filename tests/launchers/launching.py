"""What the launchers' tests share."""

from pathlib import Path

import pytest

from airflow_provider import LocalCode

PROGRAMS = LocalCode(Path(__file__).parent / "programs")
WITH_STAND_INS = 'export PATH="$JOB_CODE_DIR:$PATH"'


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)
