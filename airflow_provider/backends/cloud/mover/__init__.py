"""Bring a snapshot into the store on a cloud's volume. docs/clouds.md describes the routes."""

from airflow_provider.backends.cloud.mover.base import Mover

__all__ = ["Mover"]
