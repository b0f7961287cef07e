"""What is sent, and what is refused before anything is."""

import json
import logging

import pytest

from airflow_provider.job.errors import InvalidJob, Outage, Refused
from harness.runai_driver import Driver
from harness.waiting import wait_until

CREATE = ("POST", "/api/v1/workloads/trainings")
SECRET = 'hunter2 "$(HOME)" \\'


@pytest.fixture
def driver(runai):
    runai.hold = True
    driver = Driver(runai, pvcs=["data:/data"], root_dir="/data/jobs")
    driver.prepare()
    return driver


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"project": "nope"}, "'nope' is unknown.*research, speech, vision"),
        ({"node_pools": ["h100", "b200"]}, "unknown 'b200'.*default, h100"),
        ({"distributed_framework": "MPI"}, "one of PyTorch, XGBoost, TF, JAX.*one pod"),
        ({"mounts": ["data:/data:ro"]}, "read-only volume at /data"),
        ({"mounts": ["other:/data/jobs:ro"]}, "read-only volume at /data/jobs"),
        ({"mounts": [{"path": "/data", "claimInfo": {}, "ephemeral": True}]}, "ephemeral volume"),
        ({"mounts": ["/home/ada:/home"]}, "claimName"),
        ({"mounts": ["a:/x", "b:/x/"]}, "two volumes at /x"),
        ({"mounts": [{"claim": "a", "path": "/x"}]}, "key 'claim'"),
        ({"mounts": [{"claimName": "a", "path": "x"}]}, "full path"),
        ({"mounts": [{"claimName": "a", "path": "/x", "readOnly": "no"}]}, "readOnly"),
        ({"secrets": {"X": {"name": "held"}}}, "has no key"),
        ({"secrets": {"X" * 49: "variable"}}, "48 characters"),
        ({"custom_spec": {"name": "mine"}}, "cannot set name"),
        ({"custom_spec": {"useGivenNameAsPrefix": True}}, "cannot set useGivenNameAsPrefix"),
        ({"custom_spec": {"spec": None}}, "must be a dict"),
        ({"custom_spec": {"spec": {"args": None}}}, "cannot set args"),
        ({"custom_spec": {"backoffLimit": 3}}, "retries="),
        ({"custom_spec": {"storage": None}}, "mounts="),
        ({"custom_spec": {"storage": {"pvc": []}}}, "mounts="),
        ({"custom_spec": {"environmentVariables": None}}, "list of dicts"),
        ({"custom_spec": {"environmentVariables": [{"name": "GPUJOBS_SCRIPT"}]}}, "GPUJOBS_"),
    ],
)
def test_bad_input_makes_no_workload(runai, driver, arguments, words):
    with pytest.raises(InvalidJob, match=words):
        driver.create(**arguments)
    assert CREATE not in runai.requests


def test_a_sibling_of_the_mount_is_not_on_it(runai):
    with pytest.raises(InvalidJob, match=r"on no mounted volume \(mounted: /data\)"):
        Driver(runai, pvcs=["data:/data"], root_dir="/database").prepare()


def test_a_project_is_never_guessed(runai):
    runai.api.projects.append({"id": "9", "name": "research", "clusterId": "second"})
    with pytest.raises(InvalidJob, match="project is missing"):
        Driver(runai, project="").prepare()
    with pytest.raises(InvalidJob, match=r"cluster_id.*second"):
        Driver(runai).prepare()
    assert Driver(runai, cluster_id="second").prepare().project == "research"


def test_preparing_again_changes_nothing_and_calls_nothing(runai, driver):
    spec = driver.prepare(mounts=["sets:/sets:ro"], node_pools="h100")
    runai.requests.clear()
    assert driver.platform.prepare(spec, "/data/jobs") == spec
    assert runai.requests == []


def test_resources_reach_the_request(runai, driver):
    sizes = {"nodes": 3, "gpus_per_node": 8, "tasks_per_node": 2, "cpus_per_task": 4, "memory": "2G"}
    driver.create(project="vision", node_pools=["h100", "default"], mounts=["sets:/sets:ro"], **sizes)
    (made,) = runai.workloads
    assert (made.project["name"], made.gpus, made.spec["nodePools"]) == ("vision", 8, ["h100", "default"])
    assert (made.spec["compute"]["cpuCoreRequest"], made.spec["compute"]["cpuMemoryLimit"]) == (8, "2048Mi")
    assert made.spec["storage"]["pvc"] == [
        {"claimName": "data", "path": "/data", "existingPvc": True, "readOnly": False},
        {"claimName": "sets", "path": "/sets", "existingPvc": True, "readOnly": True},
    ]


@pytest.mark.parametrize("wrap", [dict, lambda spec: {"spec": spec}])
def test_custom_spec_merges_deeply_and_adds_variables(runai, driver, wrap):
    node = {"name": "NODE", "podFieldRef": {"path": "spec.nodeName"}}
    changes = {"compute": {"cpuCoreLimit": 9, "largeShmRequest": None}, "environmentVariables": [node]}
    driver.create(gpus_per_node=2, custom_spec=wrap(changes))
    spec = runai.workloads[0].spec
    assert spec["compute"] == {"gpuDevicesRequest": 2, "cpuCoreLimit": 9}
    assert [each["name"] for each in spec["environmentVariables"]] == ["GPUJOBS_SCRIPT", "NODE"]


def test_the_platforms_refusal_is_quoted(driver):
    with pytest.raises(Refused, match=r"400.*unknown field 'prority'"):
        driver.create(custom_spec={"prority": 1})


def test_a_mover_is_one_small_pod(runai, driver):
    driver.create(is_mover=True, nodes=4, gpus_per_node=8, custom_spec={"priorityClass": "high"})
    (made,) = runai.workloads
    assert (made.collection, made.gpus) == ("trainings", 0)
    assert made.spec["autoDeletionTimeAfterCompletionSeconds"] == 3600
    assert "priorityClass" not in made.spec


def test_a_lost_create_is_not_repeated_and_is_found_again(runai, driver):
    runai.lose_next_create_answer()
    with pytest.raises(Outage):
        driver.create()
    assert runai.requests.count(CREATE) == 1
    assert [driver.create().id] == [workload.id for workload in runai.workloads]


def test_only_a_429_repeats_a_create(runai, driver):
    runai.fail_next(1, 502)
    with pytest.raises(Outage):
        driver.create()
    assert not runai.workloads
    runai.fail_next(1, 429)
    driver.create()
    assert len(runai.workloads) == 1


def test_a_taken_name_that_is_not_listed_yet_is_an_outage(runai, driver):
    runai.fail_next(1, 409)
    with pytest.raises(Outage, match="does not list it yet"):
        driver.create()


def test_secrets_reach_the_pod_in_the_tasks_project_and_nothing_else(runai, caplog):
    caplog.set_level(logging.DEBUG)
    driver = Driver(runai)
    runai.add_secret("gj-job-of-another", "kept")
    for _ in range(2):
        held = driver.platform.put_secrets("gj-job", {"X": SECRET})
        workload = driver.create('echo "$X"', held=held, project="vision")
    assert wait_until(lambda: driver.log(workload)) == f"{SECRET}\n".encode()
    assert "hunter2" not in json.dumps(runai.workloads[0].body) + caplog.text
    assert "X" not in driver.platform.variables(workload)
    for _ in range(2):
        driver.platform.delete_secrets("gj-job")
    assert list(runai.secrets) == ["genericsecret-gj-job-of-another"]


def test_an_error_that_echoes_a_secret_is_masked(runai, driver):
    held = driver.platform.put_secrets("gj-job", {"X": SECRET})
    runai.fail_next(1, 400, message=f"bad value {SECRET} in {json.dumps(SECRET)}")
    with pytest.raises(Refused, match="bad value") as caught:
        driver.create(held=held)
    assert "hunter2" not in str(caught.value)
    assert not runai.workloads
