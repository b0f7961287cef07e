"""One Run:ai workload, with the behaviour of the controllers behind it."""

import json
import uuid
from datetime import UTC, datetime

from harness.pods import GRACE_SECONDS, PodMount
from harness.runai_rules import expand, split_words

FINAL = ("Completed", "Failed", "Stopped")
FAILURES = {
    "oom": ("OOMKilled", "Container of pod {pod} was terminated: OOMKilled"),
    "node": ("NodeNotReady", "Node is not ready"),
}


def now():
    return datetime.now(UTC).isoformat(timespec="microseconds")


class RunaiWorkload:
    """`pods` are those of its latest start, pod 0 first. `shown` overrides fields of its record."""

    def __init__(self, collection, body, project):
        self.collection, self.body, self.project = collection, body, project
        self.id, self.name, self.spec = str(uuid.uuid4()), body["name"], body["spec"]
        self.pods, self.events, self.shown = [], [], {}
        self.created_at, self.deleted_at = now(), None
        self._removed = set()
        self._restarts_left = self.spec.get("backoffLimit", 6)
        self._enter("Creating")

    @property
    def is_deleted(self):
        return self.phase == "Deleting"

    @property
    def is_live(self):
        return bool(self._running) or self.phase not in (*FINAL, "Deleting")

    @property
    def gpus(self):
        """Of each pod."""
        return self.spec.get("compute", {}).get("gpuDevicesRequest", 0)

    @property
    def log_path(self):
        if external_name := self.shown.get("externalWorkloadName"):
            return f"external/external/{external_name}"
        framework = self.spec.get("distributedFramework")
        return f"distributed/{framework.lower()}/{self.name}" if framework else f"training/runai/{self.name}"

    @property
    def pods_with_logs(self):
        return [pod for pod in self.pods if pod.name not in self._removed or pod.exit_code is None]

    @property
    def _running(self):
        return [pod for pod in self.pods if pod.exit_code is None]

    def advance(self, host, secrets, is_held):
        if self.phase in ("Creating", "Pending", "Initializing") and not self._running:
            self._schedule(host, secrets, is_held)
        elif self.phase == "Running":
            self._judge()
        elif self.phase == "Stopping" and not self._running:
            self._enter("Stopped")
        elif self.phase == "Deleting" and not self._running:
            self.deleted_at = self.deleted_at or now()

    def delete(self):
        self._remove(self.pods)
        self._enter("Deleting")

    def suspend(self):
        self._remove(self.pods)
        self._enter("Stopping")

    def preempt(self):
        self._note("Evict", f"Pod {self.pods[0].name} was preempted by a higher priority workload", "Normal")
        self._remove(self.pods)
        self._enter("Pending", "The workload was preempted")

    def fail_pod(self, index, cause):
        pod, (reason, message) = self.pods[index], FAILURES[cause]
        self._note(reason, message.format(pod=pod.name), "Warning")
        if cause == "node":
            self._removed.add(pod.name)
        pod.kill()

    def record(self, cluster_id):
        variables = self.spec.get("environmentVariables", [])
        framework = self.spec.get("distributedFramework")
        failed = {
            "type": "Failed",
            "status": "True",
            "reason": "BackoffLimitExceeded",
            "message": self.message,
        }
        return {
            **{"id": self.id, "name": self.name, "tenantId": 1, "clusterId": cluster_id},
            **{"projectId": self.project["id"], "projectName": self.project["name"]},
            **{
                "departmentId": "1",
                "departmentName": "default",
                "namespace": f"runai-{self.project['name']}",
            },
            **{"priority": 50, "priorityClassName": "train", "category": "Train", "source": "Control-plane"},
            **dict.fromkeys(("phaseUpdatedAt", "k8sPhaseUpdatedAt", "updatedAt"), self._changed_at),
            **{"createdAt": self.created_at, "deletedAt": self.deleted_at, "runningPods": len(self._running)},
            **{"phase": self.phase, "k8sPhase": self.phase, "phaseMessage": self.message},
            "type": "Distributed" if self.collection == "distributed" else "Training",
            "distributedFramework": f"{framework}Job" if framework else "",
            "conditions": [failed] if self.phase == "Failed" else [],
            "environmentVariables": {each["name"]: each.get("value", "") for each in variables},
        }

    def submission(self):
        return {
            **self.body,
            **{"workloadId": self.id, "requestedName": self.name, "createdBy": "airflow"},
            **{"createdAt": self.created_at, "desiredPhase": "Deleted" if self.is_deleted else "Running"},
        }

    def _enter(self, phase, message=""):
        if (phase, message) != (getattr(self, "phase", None), getattr(self, "message", None)):
            self.phase, self.message, self._changed_at = phase, message, now()

    def _note(self, reason, message, kind):
        self.events.append({"createdAt": now(), "type": kind, "reason": reason, "message": message})

    def _remove(self, pods):
        for pod in pods:
            if pod.name not in self._removed and pod.exit_code is None:
                pod.terminate(self.spec.get("terminationGracePeriodSeconds", GRACE_SECONDS))
            self._removed.add(pod.name)

    def _schedule(self, host, secrets, is_held):
        wanted = [each["secret"] for each in self.spec.get("environmentVariables", []) if "secret" in each]
        if is_held:
            self._enter("Pending", "The project is over its quota of GPUs")
        elif missing := [each["name"] for each in wanted if each["key"] not in secrets.get(each["name"], {})]:
            self._enter("Initializing", f'CreateContainerConfigError: secret "{missing[0]}" not found')
        else:
            self.pods = [self._start(host, rank, secrets) for rank in range(len(self._pod_names()))]
            self._removed = set()
            self._note("Started", "Started container", "Normal")
            self._enter("Running")

    def _judge(self):
        codes = [pod.exit_code for pod in self.pods]
        failed = next((pod for pod, code in zip(self.pods, codes, strict=True) if code), None)
        if failed and (self._restarts_left or self.spec.get("restartPolicy") != "Never"):
            self._restarts_left = max(0, self._restarts_left - 1)
            self._remove(self.pods)
            return self._enter("Pending", "Restarting")
        if failed:
            self._enter("Failed", f"Pod {failed.name} failed")
        elif codes[0] == 0:
            # Kubeflow goes by the first pod alone.
            self._enter("Completed")
        if self.phase in FINAL and (policy := self.spec.get("cleanPodPolicy", "None")) != "None":
            self._remove(self.pods if policy == "All" else self._running)
        return None

    def _pod_names(self):
        if self.collection != "distributed":
            return [f"{self.name}-0-0"]
        master = [f"{self.name}-master-0"] if self.body.get("masterSpecSameAsWorker") else []
        return [*master, *(f"{self.name}-worker-{index}" for index in range(self.spec["numWorkers"]))]

    def _start(self, host, rank, secrets):
        env, names = {}, self._pod_names()
        for each in self.spec.get("environmentVariables", []):
            held = each.get("secret")
            env[each["name"]] = (
                secrets[held["name"]][held["key"]] if held else expand(each.get("value", ""), env)
            )
        env.update(self._kubeflow_variables(rank, names))
        words = [word for key in ("command", "args") for word in split_words(self.spec.get(key, ""))]
        mounts = [
            PodMount(pvc["claimName"], pvc["path"], pvc.get("readOnly", False))
            for pvc in sorted(self.spec.get("storage", {}).get("pvc", []), key=lambda pvc: pvc["path"])
        ]
        command = [expand(word, env) for word in words]
        return host.start(names[rank], self.spec["image"], command, env, mounts, names)

    def _kubeflow_variables(self, rank, names):
        framework = self.spec.get("distributedFramework")
        if framework == "TF":
            cluster = {"worker": [f"{name}:2222" for name in names]}
            return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})}
        if framework == "JAX":
            return {
                "COORDINATOR_ADDRESS": names[0],
                "NUM_PROCESSES": str(len(names)),
                "PROCESS_ID": str(rank),
            }
        per_node = self.gpus or 1
        sizes = {"PET_NNODES": len(names), "PET_NPROC_PER_NODE": per_node} if framework == "PyTorch" else {}
        places = {"MASTER_ADDR": names[0], "MASTER_PORT": 23456, "RANK": rank, "WORLD_SIZE": len(names)}
        if sizes:
            places |= {"PET_MASTER_ADDR": names[0], "PET_MASTER_PORT": 23456, "PET_NODE_RANK": rank}
            places["WORLD_SIZE"] *= per_node
        given = {**sizes, **(places if self.body.get("masterSpecSameAsWorker") else {})}
        return {name: str(value) for name, value in given.items()}
