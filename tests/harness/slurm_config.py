"""The configuration files of the test cluster."""

NODES = ("n1", "n2", "n3", "n4")
GPUS_PER_NODE = 8

SLURM_CONF = """\
ClusterName=test
SlurmctldHost={hostname}({address})
SlurmctldPort={ports[slurmctld]}
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire, and Slurm takes nothing under 5 seconds.
AuthInfo=socket={directory}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmdSpoolDir={directory}/spool-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0,sched_min_interval=100000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=3
UnkillableStepProgram={directory}/unkillable.sh
ReturnToService=2
{nodes}
PartitionName=batch Nodes=ALL Default=YES
PartitionName=small Nodes=ALL MaxNodes=1 MaxTime=10
PartitionName=urgent Nodes=ALL PriorityTier=10
PartitionName=down Nodes=ALL State=DOWN
"""

# Slurm drains the node of a step that outlives SIGKILL by a minute, just after it has run this. With one node
# less, all later jobs that need four would wait for ever.
UNKILLABLE = """\
#!/bin/sh
export SLURM_CONF={directory}/slurm.conf PATH=/usr/bin:/bin
exec >>{directory}/unkillable.log 2>&1
echo "A step of job $SLURM_JOB_ID does not end."
ps -e --forest -o pid,stat,etimes,wchan,args
setsid --fork sh -c '
    sleep 3
    nodes=$(sinfo --noheader --list-reasons --format="%N %E" | sed -n "s/ Kill task failed//p" | paste -sd,)
    scontrol update NodeName="$nodes" State=RESUME
'
"""

NODE = "NodeName={name} NodeAddr={address} Port={port} CPUs=64 RealMemory=512000 Gres=gpu:{gpus}"

ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={address}
AccountingStoragePort={ports[slurmdbd]}
AccountingStoragePass={directory}/munge.socket
AccountingStorageTRES=gres/gpu
"""

SLURMDBD_CONF = """\
DbdHost=localhost
DbdAddr={address}
DbdPort={ports[slurmdbd]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
CommunicationParameters=NoInAddrAny
PidFile={directory}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=root
"""


def write_config(sandbox, *, hostname, address, ports, accounting, extra_lines):
    values = {"directory": sandbox.path, "hostname": hostname, "address": address, "ports": ports}
    nodes = [NODE.format(name=name, address=address, port=ports[name], gpus=GPUS_PER_NODE) for name in NODES]
    parts = [SLURM_CONF.format(nodes="\n".join(nodes), **values)]
    if accounting:
        parts.append(ACCOUNTING.format(**values))
        sandbox.write("slurmdbd.conf", SLURMDBD_CONF.format(**values), mode=0o600)
    sandbox.write("slurm.conf", _overridden("".join(parts), extra_lines))
    sandbox.write("unkillable.sh", UNKILLABLE.format(**values), mode=0o755)
    for index in range(GPUS_PER_NODE):
        (sandbox.path / f"gpu{index}").symlink_to("/dev/null")
    sandbox.write("gres.conf", f"Name=gpu File={sandbox.path}/gpu[0-{GPUS_PER_NODE - 1}]\n")


def _overridden(text, extra_lines):
    """Slurm's commands complain of a key that is set twice, so drop the default."""
    keys = {line.partition("=")[0] for line in extra_lines} - {"NodeName", "PartitionName"}
    kept = [line for line in text.splitlines() if line.partition("=")[0] not in keys]
    return "\n".join([*kept, *extra_lines, ""])
