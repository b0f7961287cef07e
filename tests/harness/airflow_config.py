"""Airflow's settings for tests: quick to react, and nearly idle on two cores."""

import base64
import secrets

from harness.machine import free_port

# `dag_rights.py` says which DAGs the guest may read.
USERS = {"admin": "admin", "guest": "viewer"}
TUNING = {
    "core.load_examples": False,
    "core.dags_are_paused_at_creation": False,
    "core.dag_discovery_safe_mode": False,
    "core.dagbag_import_timeout": 120,
    "core.default_task_retry_delay": 1,
    "core.hostname_callable": "socket.gethostname",
    "core.min_serialized_dag_update_interval": 0,
    "core.mp_start_method": "fork",
    "core.parallelism": 12,
    "core.test_connection": "Enabled",
    "database.check_migrations": False,
    "logging.colored_console_log": False,
    # A new or changed file is parsed within a second or two, and no other ever again.
    "dag_processor.bundle_refresh_check_interval": 1,
    "dag_processor.refresh_interval": 1,
    "dag_processor.min_file_process_interval": 86400,
    "dag_processor.dag_file_processor_timeout": 150,
    "dag_processor.print_stats_interval": 0,
    "scheduler.scheduler_idle_sleep_time": 0.5,
    "scheduler.trigger_timeout_check_interval": 1,
    # Deaths are noticed in about 20 seconds. Any less, and a busy machine looks dead.
    "scheduler.scheduler_heartbeat_sec": 2,
    "scheduler.scheduler_health_check_threshold": 20,
    "scheduler.orphaned_tasks_check_interval": 5,
    "scheduler.task_instance_heartbeat_timeout": 20,
    "scheduler.task_instance_heartbeat_timeout_detection_interval": 2,
    "triggerer.job_heartbeat_sec": 2,
    "triggerer.triggerer_health_check_threshold": 15,
    "workers.min_heartbeat_interval": 2,
    "workers.execution_api_timeout": 30,
}


def airflow_environment(url, database_url, overrides):
    settings = {
        **TUNING,
        "api.base_url": url,
        "api.secret_key": secrets.token_hex(32),
        "api_auth.jwt_secret": secrets.token_hex(64),
        "core.auth_manager": "dag_rights.DagRights",
        "core.simple_auth_manager_users": ",".join(f"{name}:{role}" for name, role in USERS.items()),
        "core.execution_api_server_url": f"{url}/execution/",
        "core.fernet_key": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
        "database.sql_alchemy_conn": database_url,
        # The log servers cannot bind to loopback, so they are off, and the API server reads the files.
        # It still calls them, and must not reach those of another Airflow.
        "logging.trigger_log_server_port": free_port(),
        "logging.worker_log_server_port": free_port(),
        **overrides,
    }
    return {f"AIRFLOW__{name.replace('.', '__').upper()}": str(value) for name, value in settings.items()}
