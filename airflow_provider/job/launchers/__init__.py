"""Launchers start a task's processes. Their shell parts are in backends/runner/launchers/."""

from airflow_provider.job.launchers.base import Launcher, Place
from airflow_provider.job.launchers.fault_tolerant import FaultTolerant
from airflow_provider.job.launchers.mpi import Mpi
from airflow_provider.job.launchers.nsight import Nsight
from airflow_provider.job.launchers.ray_cluster import RayCluster
from airflow_provider.job.launchers.template import TemplateLauncher
from airflow_provider.job.launchers.torchrun import Torchrun

__all__ = [
    "FaultTolerant",
    "Launcher",
    "Mpi",
    "Nsight",
    "Place",
    "RayCluster",
    "TemplateLauncher",
    "Torchrun",
]
