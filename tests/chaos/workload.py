"""The tasks of a chaos run, and what each is meant to do."""

from dataclasses import dataclass

TASK = "job"
# Beside our kills, a busy Airflow uses up tries of its own.
RETRIES = 9
# How often each plan is drawn. The last two run until the chaos marks or clears their task.
PLANS = {"succeeds": 72, "fails once": 14, "always fails": 2, "is marked failed": 6, "is cleared": 6}

COMMAND = """
cd "$JOB_CHECKPOINT_DIR" && exec 9>lock || exit 1
flock --nonblock 9 || echo "$SLURM_JOB_ID" >> overlaps
echo "$SLURM_JOB_ID" >> starts
sleep "$SECONDS_TO_RUN"
case $PLAN/$JOB_ATTEMPT in
    "fails once/1" | "always fails/"*) exit 3 ;;
    "is marked failed/"* | "is cleared/1") sleep infinity ;;
esac
echo "[$INDEX, $SLURM_JOB_ID]" > "$JOB_RESULT_FILE"
"""
DAG = """
from datetime import timedelta
from airflow.sdk import DAG
from airflow_provider import LocalCode, SlurmJobOperator

with DAG(DAG_ID, max_active_tasks=1000):
    SlurmJobOperator.partial(
        task_id={task!r}, conn_id="cluster", command={command!r}, code=LocalCode(__file__), poll_interval=2,
        retries={retries}, retry_delay=timedelta(seconds=1),
    ).expand_kwargs({elements!r})
"""
REAPER = """
from airflow.sdk import DAG
from airflow_provider import ReapJobsOperator

with DAG(DAG_ID):
    ReapJobsOperator(task_id="reap", conn_id="cluster")
"""


@dataclass(frozen=True)
class Element:
    index: int
    plan: str
    seconds: int
    deferrable: bool

    @property
    def arguments(self):
        env = {"INDEX": self.index, "PLAN": self.plan, "SECONDS_TO_RUN": self.seconds}
        return {"env": env, "deferrable": self.deferrable}

    def files(self, root_dir, name):
        """The ids that this element's jobs wrote to a file of their checkpoint directory."""
        paths = root_dir.glob(f"checkpoints/*/*/{TASK}.{self.index}-*/{name}")
        return [job_id for path in paths for job_id in path.read_text().split()]


def draw(random, count):
    plans = random.choices(list(PLANS), list(PLANS.values()), k=count)
    return [Element(i, plan, random.randint(1, 20), random.random() > 0.1) for i, plan in enumerate(plans)]


def dag_source(elements):
    arguments = [element.arguments for element in elements]
    return DAG.format(task=TASK, command=COMMAND, retries=RETRIES, elements=arguments)
