"""What goes wrong in a chaos run."""

import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from chaos.workload import TASK
from harness.sandbox import end

# A task that is killed more often could run out of tries, and would then rightly fail.
MOST_KILLS_PER_TASK = 2


class Faults:
    def __init__(self, random, airflow, cluster, run):
        self._random, self._airflow, self._cluster, self._run = random, airflow, cluster, run
        self._kills = Counter()
        self._acted_on = set()
        self.tally = Counter()

    def strike(self):
        weights = {
            self.kill_worker: 8,
            self.kill_worker_and_supervisor: 2,
            self.terminate_worker: 3,
            self.drop_ssh_sessions: 4,
            self.stop_sshd: 1,
            self.stop_controller: 1,
            self.stop_accounting: 1,
            self.kill_triggerer: 1,
            self.restart_triggerer: 1,
        }
        [fault] = self._random.choices(list(weights), list(weights.values()))
        if fault() is not False:
            self.tally[fault.__name__] += 1

    def act_as_a_user(self, elements, root_dir):
        """Mark or clear each task that is planned for it, once its job runs."""
        for element in elements:
            is_due = element.plan in ("is marked failed", "is cleared") and element not in self._acted_on
            if not is_due or not element.files(root_dir, "starts"):
                continue
            self._acted_on.add(element)
            self.tally[element.plan] += 1
            if element.plan == "is cleared":
                self._run.clear(TASK, element.index)
            else:
                self._run.mark(TASK, "failed", element.index)

    def kill_worker(self):
        return self._with_a_worker(lambda worker: worker.send_signal(signal.SIGKILL))

    def kill_worker_and_supervisor(self):
        return self._with_a_worker(lambda worker: end([worker.parent(), worker]))

    def terminate_worker(self):
        return self._with_a_worker(lambda worker: worker.send_signal(signal.SIGTERM))

    def drop_ssh_sessions(self):
        self._cluster.drop_sessions()

    def stop_sshd(self):
        self._outage(self._cluster.stop_sshd, self._cluster.start_sshd)

    def stop_controller(self):
        self._outage(self._cluster.stop_controller, self._cluster.start_controller)

    def stop_accounting(self):
        self._outage(self._cluster.stop_slurmdbd, self._cluster.start_slurmdbd)

    def kill_triggerer(self):
        self._airflow.kill_component("triggerer")
        self._airflow.start_component("triggerer")

    def restart_triggerer(self):
        try:
            self._airflow.stop_component("triggerer")
        except TimeoutError:
            self.tally["triggerer ignored SIGTERM"] += 1
            self._airflow.kill_component("triggerer")
        self._airflow.start_component("triggerer")

    def _outage(self, stop, start):
        stop()
        time.sleep(self._random.uniform(3, 20))
        start()

    def _with_a_worker(self, harm):
        sql = (
            "SELECT map_index, pid FROM task_instance WHERE state = 'running' AND pid IS NOT NULL ORDER BY 1"
        )
        rows = [row for row in self._airflow.database.query(sql) if self._kills[row[0]] < MOST_KILLS_PER_TASK]
        if not rows:
            return False
        index, pid = self._random.choice(rows)
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(pid)
            if self._airflow.sandbox.process("scheduler") in worker.parents():
                harm(worker)
                self._kills[index] += 1
                return True
        return False
