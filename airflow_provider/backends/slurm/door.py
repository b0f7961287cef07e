"""Reach a node of a running job, in a step beside the job's own."""

import shlex

from airflow_provider.backends.shell.base import Shell
from airflow_provider.backends.slurm.commands import Commands
from airflow_provider.backends.slurm.rows import VISIT_STEP
from airflow_provider.backends.visit.door import Door, Spot
from airflow_provider.job.identity import JobRef


class SlurmDoor(Door):
    def __init__(self, shell: Shell, commands: Commands) -> None:
        super().__init__(shell)
        self._commands = commands

    def _to_node(self, spot: Spot) -> str:
        job_id = str(spot.job.job_id) + ("" if spot.element is None else f"_{spot.element}")
        step_name = shlex.quote(f"{spot.member}$" if spot.member else "")
        clusters = self._commands.clusters
        # srun takes an element by an id of its own, and a component by its leader's.
        return f"""{self._commands.log_in()}
            job={shlex.quote(job_id)} component=()
            if [[ $member && $(<"$scripts/launch.sh") =~ --het-group=([0-9]+) ]]; then
                component=(--jobid="$job" "${{BASH_REMATCH[0]}}") job+=+${{BASH_REMATCH[1]}}
            fi
            # No step is made before the job's own, so that none can stand in its way.
            is_ready() {{
                rows=$(timeout 60 squeue{clusters} --noheader --jobs="$job" --states=RUNNING \\
                    --Format=JobArrayID:30,JobID:30,NodeList:100000) || exit
                read -r _ id list < <(grep "^$job " <<<"$rows")
                [[ $list ]] || refuse "Job $job is not running."
                timeout 60 squeue{clusters} --noheader --steps --user="$(id -un)" --format='%i %j' |
                    grep -v ' {VISIT_STEP}$' | grep -qE "^($id|${{job/+/[+]}})[.][0-9]+ "{step_name}
            }}
            await_task
            mapfile -t names < <(scontrol show hostnames "$list")
            name=$node
            [[ $node =~ ^[0-9]{{1,6}}$ ]] && name=${{names[10#$node]}}
            [[ $name && " ${{names[*]}} " == *" $name "* ]] ||
                refuse "Job $job has no node $node. It runs on $list, which count from 0."
            exec srun{clusters} "${{component[@]:---jobid=$id}}" --job-name={VISIT_STEP} --overlap \\
                --nodelist="$name" --nodes=1 --ntasks=1 --mem=0 --mpi=none \\
                --unbuffered --export=ALL --chdir=/ --quiet \\
                bash -c "rank=0 node=$(printf %q "$name"); $visit" """

    def _stop(self, job: JobRef) -> str:
        return self._commands.cancel([str(job.job_id)])
