"""The calls of Run:ai's API that the provider could use, and the state behind them."""

import base64
import json
import re
import secrets
import time
import uuid

from harness.runai_rules import NAME, ApiError, check_creation, conforming, filtered, paged, require
from harness.runai_workload import RunaiWorkload, now

CLIENT_ID, CLIENT_SECRET = "airflow", "runai-client-secret"
CLUSTER_ID = "71f69d83-ba66-4822-adf5-55ce55efd210"
_ID = r"([0-9a-f-]{36})"
_TYPED = r"/api/v1/workloads/(trainings|distributed)"
_CREDENTIALS = "/api/v1/asset/credentials/generic-secret"
_ROUTES = (
    ("GET", "/api/v1/org-unit/projects", "list_projects"),
    ("GET", "/api/v1/node-pools", "list_node_pools"),
    ("GET", f"/api/v1/clusters/{_ID}", "get_cluster"),
    ("GET", "/api/v1/workloads", "list_workloads"),
    ("GET", f"/api/v1/workloads/{_ID}", "get_workload"),
    ("GET", f"/api/v1/workloads/{_ID}/events", "list_events"),
    ("POST", _TYPED, "create_workload"),
    ("GET", f"{_TYPED}/{_ID}", "get_submission"),
    ("DELETE", f"{_TYPED}/{_ID}", "delete_workload"),
    ("POST", _CREDENTIALS, "create_credential"),
    ("GET", _CREDENTIALS, "list_credentials"),
    ("DELETE", f"{_CREDENTIALS}/{_ID}", "delete_credential"),
    ("GET", r"/cluster-api/api/v1/([^/]+)/workloads/(\w+/\w+/[^/]+)/logs/download", "download_log"),
)


class RunaiApi:
    """Each handler takes the query, the body and the path's parts, and gives a status and a reply."""

    def __init__(self, page_size):
        self.url = None
        self.page_size = page_size
        self.token_lifetime = 3600
        self.has_old_login = True
        self.tokens = {}
        self.workloads = []
        self.credentials = {}
        self.projects = [
            {"id": str(4500 + index), "name": name, "clusterId": CLUSTER_ID}
            for index, name in enumerate(("speech", "vision", "research"))
        ]
        self.node_pools = ["default", "h100"]

    def secrets_in(self, project_id=None):
        """By the names of their Kubernetes secrets, which a pod can only read in its own project."""
        return {
            f"genericsecret-{each['meta']['name']}": {
                pair["key"]: pair["value"] for pair in each["spec"]["keyValuePairs"]
            }
            for each in list(self.credentials.values())
            if project_id is None or str(each["meta"].get("projectId", project_id)) == project_id
        }

    def answer(self, method, path, query, body, authorization):
        if (method, path) == ("POST", "/api/v1/token"):
            require(self.has_old_login, "not found", 404)
            return self.log_in(body)
        if (method, path) == ("POST", "/api/v2/token"):
            return self.log_in_by_form(body)
        scheme, _, token = authorization.partition(" ")
        require(scheme == "Bearer" and self.tokens.get(token, 0) > time.time(), "Unauthorized", 401)
        for verb, pattern, handler in _ROUTES:
            if verb == method and (match := re.fullmatch(pattern, path)):
                return getattr(self, handler)(query, body, *match.groups())
        raise ApiError(404, f"no route for {method} {path}")

    def log_in(self, body):
        conforming("TokenRequest", body, 400)
        require(body.get("grantType") == "client_credentials", "unsupported grantType")
        require(
            (body.get("clientID"), body.get("clientSecret")) == (CLIENT_ID, CLIENT_SECRET), "Invalid", 401
        )
        claims = {"iat": int(time.time()), "exp": int(time.time()) + self.token_lifetime}
        middle = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
        token = f"e30.{middle}.{secrets.token_hex(8)}"
        self.tokens[token] = claims["exp"]
        return 200, conforming("TokenResponse", {"accessToken": token})

    def log_in_by_form(self, form):
        names = {"grantType": "grant_type", "clientID": "client_id", "clientSecret": "client_secret"}
        token = self.log_in({old: form.get(new) for old, new in names.items()})[1]["accessToken"]
        reply = {"access_token": token, "token_type": "Bearer", "expires_in": self.token_lifetime}
        return 200, conforming("OAuth2TokenResponse", reply)

    def list_projects(self, query, body):
        # runapy's model of this reply is a report's, of the same name, so it cannot judge it.
        projects = filtered(self.projects, query, ("name", "clusterId"))
        return 200, paged("projects", projects, query, self.page_size)

    def list_node_pools(self, query, body):
        pools = [{"name": name, "clusterId": CLUSTER_ID} for name in self.node_pools]
        return 200, paged("nodepools", filtered(pools, query, ("name", "clusterId")), query, self.page_size)

    def get_cluster(self, query, body, cluster_id):
        require(cluster_id == CLUSTER_ID, "cluster not found", 404)
        cluster = {"uuid": CLUSTER_ID, "tenantId": 1, "name": "dgx", "createdAt": now(), "domain": self.url}
        return 200, conforming("DisplayedCluster", cluster)

    def list_workloads(self, query, body):
        known = {"filterBy", "offset", "limit", "sortBy", "sortOrder", "deleted"}
        require(query.keys() <= known, "unknown parameter")
        chosen = [
            each for each in self.workloads if bool(each.deleted_at) == (query.get("deleted") == "true")
        ]
        fields = ("name", "projectId", "projectName", "clusterId", "phase", "type")
        records = filtered([each.record(CLUSTER_ID) for each in chosen], query, fields)
        page = conforming("GetWorkloads200Response", paged("workloads", records, query, self.page_size))
        for record in page["workloads"]:
            record.update(self._workload(record["id"]).shown)
        return 200, page

    def get_workload(self, query, body, workload_id):
        workload = self._workload(workload_id)
        return 200, {**conforming("WorkloadDetailed", workload.record(CLUSTER_ID)), **workload.shown}

    def list_events(self, query, body, workload_id):
        events = [{**event, "clusterId": CLUSTER_ID} for event in self._workload(workload_id).events]
        return 200, conforming("GetWorkloadEvents200Response", paged("events", events, query, self.page_size))

    def create_workload(self, query, body, collection):
        check_creation(collection, body)
        place = (body["projectId"], body["clusterId"])
        project = next((each for each in self.projects if (each["id"], each["clusterId"]) == place), None)
        require(project, "project not found in the cluster")
        require(set(body["spec"].get("nodePools", [])) <= set(self.node_pools), "unknown node pool")
        taken = [each.name for each in self.workloads if each.project is project and not each.deleted_at]
        require(
            body["name"] not in taken, f"Workload named '{body['name']}' already exists in the project", 409
        )
        self.workloads.append(workload := RunaiWorkload(collection, body, project))
        return 202, self.get_submission(query, None, collection, workload.id)[1]

    def get_submission(self, query, body, collection, workload_id):
        model = "DistributedWorkload" if collection == "distributed" else "Training1"
        return 200, conforming(model, self._workload(workload_id, collection).submission())

    def delete_workload(self, query, body, collection, workload_id):
        workload = self._workload(workload_id, collection)
        require(not workload.deleted_at, "workload not found", 404)
        workload.delete()
        return 202, conforming("HttpResponse", {"code": 202, "message": "Accepted"})

    def create_credential(self, query, body):
        meta = conforming("GenericSecretCreationRequest", body, 400)["meta"]
        require(NAME.fullmatch(meta["name"]), "invalid name")
        is_known = str(meta.get("projectId")) in [project["id"] for project in self.projects]
        require(meta["scope"] == "project" and is_known, "the application may only use its projects", 403)
        require(f"genericsecret-{meta['name']}" not in self.secrets_in(), "the asset already exists", 409)
        return 202, conforming("GenericSecret", self._shown(self.hold_credential(body)))

    def hold_credential(self, body):
        self.credentials[asset_id := str(uuid.uuid4())] = body
        return asset_id

    def list_credentials(self, query, body):
        entries = [self._shown(asset_id) for asset_id in self.credentials]
        named = [each for each in entries if query.get("name", "") in each["meta"]["name"]]
        return 200, conforming("GenericSecretListResponse", {"entries": named})

    def delete_credential(self, query, body, asset_id):
        require(self.credentials.pop(asset_id, None), "asset not found", 404)
        return 202, conforming("HttpResponse", {"code": 202, "message": "Accepted"})

    def download_log(self, query, body, project, path):
        for workload in reversed(self.workloads):
            if (workload.project["name"], workload.log_path) == (project, path):
                require(workload.pods, "container is waiting to start")
                # Without a pod's name, nothing promises the first one.
                for pod in reversed(workload.pods_with_logs):
                    if query.get("pod", pod.name) == pod.name:
                        return 200, pod.log
        raise ApiError(404, "pod not found")

    def _workload(self, workload_id, collection=None):
        found = next((each for each in self.workloads if each.id == workload_id), None)
        require(found and collection in (None, found.collection), "workload not found", 404)
        return found

    def _shown(self, asset_id):
        made = {"createdBy": CLIENT_ID, "updatedBy": CLIENT_ID, "createdAt": now(), "updatedAt": now()}
        meta = {**self.credentials[asset_id]["meta"], **made, "id": asset_id, "kind": "genericSecret"}
        return {"meta": meta, "spec": {"keyId": 1}}
