"""Keep the ledger of a cloud volume's code in an Airflow Variable."""

import hashlib
import logging
from dataclasses import dataclass

from airflow.sdk import Variable
from airflow.sdk.exceptions import AirflowRuntimeError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LedgerVariable:
    site: str
    root_dir: str

    @property
    def key(self) -> str:
        """This is a stored format."""
        return "gpujobs_ledger_" + hashlib.sha256(f"{self.site}\0{self.root_dir}".encode()).hexdigest()[:16]

    def read(self) -> str | None:
        """Airflow answers an outage with the default, too. That only has code sent again."""
        text: str | None = Variable.get(self.key, default=None)
        return text

    def write(self, text: str) -> None:
        description = f"The code that was sent to {self.root_dir}. Deleting this only has it sent again."
        try:
            Variable.set(self.key, text, description)
        except AirflowRuntimeError as error:
            log.warning("Could not write the Variable %s, so code may be sent again: %s", self.key, error)
