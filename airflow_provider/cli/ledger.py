"""Keep the ledger of a cloud volume's code in this user's cache."""

from dataclasses import dataclass
from pathlib import Path

from airflow_provider.packaging.cache import cache_path


@dataclass(frozen=True)
class LedgerFile:
    site: str
    root_dir: str

    def read(self) -> str | None:
        return self._path.read_text() if self._path.exists() else None

    def write(self, text: str) -> None:
        self._path.write_text(text)

    @property
    def _path(self) -> Path:
        return cache_path("ledgers", f"{self.site}\0{self.root_dir}")
