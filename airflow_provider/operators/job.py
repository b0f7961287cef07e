"""Run a job wherever its connection leads."""

from airflow_provider.operators.slurm import SlurmArguments


class JobOperator(SlurmArguments):
    """Takes its backend from the type of its connection, and this machine if it has none.

    It accepts the arguments of every backend. Each backend uses its own and passes over the others.
    """
