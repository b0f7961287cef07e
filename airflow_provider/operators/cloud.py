"""The arguments that both clouds add."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider.operators.base import BaseJobOperator


class CloudArguments(BaseJobOperator):
    template_fields: Sequence[str] = (*BaseJobOperator.template_fields, "custom_spec")

    def __init__(
        self,
        *,
        custom_spec: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.custom_spec = custom_spec
        self._check_early()
