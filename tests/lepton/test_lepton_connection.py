"""The connection, and what the SDK may and may not touch."""

import json
import os
import subprocess
import sys

import pytest

from airflow_provider import LeptonHook
from airflow_provider.provider_info import get_provider_info


@pytest.fixture
def press_test(monkeypatch):
    def press_test(connection):
        monkeypatch.setenv("AIRFLOW_CONN_TRIED", json.dumps(connection))
        return LeptonHook("tried").test_connection()

    return press_test


def run_python(code, **env):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_form_with_blank_fields_and_pasted_credentials_works(server, press_test):
    (form,) = (
        each for each in get_provider_info()["connection-types"] if each["connection-type"] == "lepton"
    )
    connection = server.connection()
    connection["extra"] = dict.fromkeys(form["conn-fields"], "") | connection["extra"]
    connection["password"] = f"{server.workspace_id}:{server.token}\n"
    connection["host"] = server.url.partition("api/")[0]

    worked, message = press_test(connection)

    assert worked, message
    assert "gpu.2xh100" in message
    assert connection["extra"]["root_dir"] in message


def test_a_bad_field_is_named(server, press_test):
    good = server.connection()
    for connection, message in [
        (good | {"host": f"{server.url}x"}, "workspace URL (host)"),
        (good | {"host": f"{server.url}?a=b"}, "host must be the workspace's URL"),
        (good | {"login": f"ws:{server.token}"}, "login must be the workspace id"),
        (good | {"password": ""}, "password must be"),
        (good | {"password": f"{server.token}\nmore"}, "on one line"),
        (server.connection(resource_shape="nope"), "resource_shape 'nope' is unknown"),
        (server.connection(mover_shape="nope"), "mover_shape 'nope' is unknown"),
        (server.connection(root_dir="/elsewhere"), "on no mounted volume"),
    ]:
        worked, said = press_test(connection)

        assert not worked
        assert message in said
        assert server.token not in said


def test_the_home_directory_and_ambient_logins_play_no_part(server, tmp_path):
    (tmp_path / ".cache/lepton").mkdir(parents=True)
    # The SDK's import fails on an empty one.
    (tmp_path / ".cache/lepton/workspace_info.yaml").touch()
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login someone password else\n")
    before = sorted(tmp_path.rglob("*"))

    said = run_python(
        "import os, airflow_provider as p\n"
        "print(p.LeptonHook().test_connection(), os.getenv('LEPTON_CACHE_DIR'))",
        HOME=str(tmp_path),
        AIRFLOW_CONN_LEPTON_DEFAULT=json.dumps(server.connection()),
        LEPTON_WORKSPACE_TOKEN="ambient",
        LEPTON_WORKSPACE_URL=f"{server.url}-ambient",
    )

    assert "(True, 'Reached" in said
    assert said.endswith(" None\n")
    assert sorted(tmp_path.rglob("*")) == before


def test_only_a_lepton_connection_needs_the_extra(server):
    code = """
import sys, airflow_provider as p
for name in p.__all__:
    getattr(p, name)
p.SlurmJobOperator(task_id="a", command="true"), p.LeptonJobOperator(task_id="b", command="true")
assert "leptonai" not in sys.modules
sys.modules["leptonai"] = None
print(p.LeptonHook().test_connection())
"""

    said = run_python(code, AIRFLOW_CONN_LEPTON_DEFAULT=json.dumps(server.connection()))

    assert 'pip install ".[lepton]"' in said
