"""What Airflow's Connections page sends and gets, through a real API server."""

import json
import secrets

import httpx
import pytest
from airflow.sdk import Connection
from airflow.sdk._shared.secrets_masker import DEFAULT_SENSITIVE_FIELDS
from cryptography.fernet import Fernet

from airflow_provider.provider_info import get_provider_info
from airflow_provider.services.connections import fields_of
from airflow_provider.ui.connection_forms import editable_extras
from harness.clouds import CLOUDS, cloud_server

FORMS = {kind["connection-type"]: kind["conn-fields"] for kind in get_provider_info()["connection-types"]}
# Never contacted.
LEPTON = {"conn_type": "lepton", "host": "127.0.0.1", "login": "id", "password": "a-long-token"}


class ConnectionsPage:
    """Makes the requests of the page, which logs in with a cookie."""

    def __init__(self, airflow, client):
        self._airflow, self._client = airflow, client
        login = {"username": "admin", "password": airflow.password}
        client.cookies["_token"] = client.post("/auth/token", json=login).json()["access_token"]

    def add(self, connection):
        return self._airflow.add_connection(f"page{secrets.token_hex(4)}", connection)

    def row(self, conn_id):
        answer = self._client.get("/api/v2/connections", params={"connection_id_pattern": conn_id})
        [row] = answer.raise_for_status().json()["connections"]
        return row

    def extras(self, conn_id):
        return json.loads(self.row(conn_id)["extra"])

    def test(self, conn_id):
        if not self._airflow.is_3_3:
            return self._client.post("/api/v2/connections/test", json={"connection_id": conn_id})
        row = self.row(conn_id)
        body = {name: value or "" for name, value in row.items() if name != "team_name"}
        return self._client.post("/api/v2/connections/test", json={**body, "port": row["port"] or 0})

    def save(self, conn_id, **extras):
        body = {**self.row(conn_id), "extra": json.dumps(self.extras(conn_id) | extras)}
        return self._client.patch(
            f"/api/v2/connections/{conn_id}", json=body, params={"update_mask": "extra"}
        )


@pytest.fixture(scope="module")
def page(airflow):
    with httpx.Client(base_url=airflow.url, timeout=180, trust_env=False) as client:
        yield ConnectionsPage(airflow, client)


def assert_tested(page, connection, success, bad_extra):
    answer = page.test(page.add(connection)).raise_for_status().json()
    assert answer["status"], answer
    assert success in answer["message"]

    conn_id = page.add({**connection, "extra": connection["extra"] | {bad_extra: "/proc/nowhere"}})
    answer = page.test(conn_id).raise_for_status().json()
    assert not answer["status"]
    assert "/proc/nowhere" in answer["message"]


def test_the_test_button_on_a_local_connection_which_has_no_port(page, tmp_path):
    connection = {"conn_type": "gpujobs_local", "extra": {"root_dir": str(tmp_path)}}

    assert_tested(page, connection, "Jobs run as", "checkpoint_root")


@pytest.mark.full
def test_the_test_button_on_slurm(page, cluster):
    assert_tested(page, cluster.connection(), "Reached slurm", "partition")


@pytest.mark.full
@pytest.mark.parametrize("conn_type", CLOUDS)
def test_the_test_button_on_a_cloud_whose_password_is_masked(page, conn_type):
    with cloud_server(conn_type) as server:
        connection = server.connection()
        assert_tested(page, connection, connection["login"], "root_dir")


@pytest.mark.full
def test_the_test_button_on_kubernetes(page, kubernetes_cluster):
    assert_tested(page, kubernetes_cluster.connection(), "Reached Kubernetes", "kube_config_path")


def test_the_page_gets_every_field_and_other_clients_and_types_get_what_is_stored(airflow, page):
    extras = {"root_dir": "/data/jobs", "lost_after": "9m"}
    ours, other = (page.add({"conn_type": kind, "extra": extras}) for kind in ("dgx_cloud", "generic"))

    assert page.extras(ours) == dict.fromkeys(FORMS["dgx_cloud"]) | extras
    assert page.extras(other) == extras
    [row] = airflow.api("GET", "/connections", connection_id_pattern=ours)["connections"]
    assert json.loads(row["extra"]) == extras


def test_a_name_can_be_added_to_the_image_pull_secrets(page):
    conn_id = page.add({**LEPTON, "extra": {"image_pull_names": "ngc,hub"}})

    page.save(
        conn_id, image_pull_names=page.extras(conn_id)["image_pull_names"] + ",third"
    ).raise_for_status()

    assert page.extras(conn_id)["image_pull_names"] == "ngc,hub,third"


@pytest.mark.parametrize("stored", ["ngc,hub", ["ngc", "hub"]], ids=["text", "list"])
def test_a_hidden_value_survives_an_edit_and_cannot_be_saved_in_part(airflow, page, stored):
    conn_id = page.add({**LEPTON, "extra": {"image_pull_secrets": stored}})

    refused = page.save(conn_id, image_pull_secrets=page.extras(conn_id)["image_pull_secrets"] + ",third")
    page.save(conn_id, image="trainer").raise_for_status()

    assert refused.status_code == 400
    assert "image_pull_secrets holds ***" in refused.json()["detail"]
    [[extra]] = airflow.database.query("SELECT extra FROM connection WHERE conn_id = %s", conn_id)
    saved = json.loads(Fernet(airflow.env["AIRFLOW__CORE__FERNET_KEY"]).decrypt(extra))
    assert (saved["image_pull_secrets"], saved["image"]) == (stored, "trainer")


def test_the_script_that_the_plugin_names_is_served_and_defines_its_component(airflow):
    # Otherwise Airflow 3.3 would draw an error into each of its pages.
    [script] = [app for plugin in airflow.api("GET", "/plugins")["plugins"] for app in plugin["react_apps"]]

    assert f"globalThis.{script['name']} = " in airflow.api.page(script["bundle_url"])


def test_airflow_hides_no_field_that_is_not_a_secret():
    hidden = {
        name
        for form in FORMS.values()
        for name, field in form.items()
        if any(word in name for word in DEFAULT_SENSITIVE_FIELDS)
        and field["schema"].get("format") != "password"
    }

    assert hidden == set()


@pytest.mark.parametrize(
    "extras",
    [
        {"image_pull_secrets": "ngc,hub", "image_pull_names": None},
        {"image_pull_secrets": ["ngc", "hub"]},
        {"image_pull_secrets": "old", "image_pull_names": "ngc, hub"},
        {"image_pull_names": "ngc\nhub\n"},
        {"image_pull_names": '["ngc", "hub"]'},
    ],
)
def test_the_names_arrive_under_either_key_however_they_are_written(extras):
    fields = fields_of(Connection(conn_id="tried", conn_type="lepton", extra=json.dumps(extras)))

    assert fields.names("image_pull_secrets") == "ngc,hub"


def test_the_jump_hosts_of_the_form_are_those_of_ssh():
    fields = fields_of(Connection(conn_id="tried", conn_type="slurm", extra='{"jump_hosts": "me@gate"}'))

    assert fields.extras == {"proxy_jump": "me@gate"}


def test_a_switch_shows_what_a_text_means_and_an_absent_one_sets_nothing():
    shown = editable_extras({"no_host_key_check": "false"}, FORMS["slurm"])

    assert shown["no_host_key_check"] is False
    assert shown["prepare_on_login_node"] is None
