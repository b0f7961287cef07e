"""What a cloud's data mover needs from the program around it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_provider.backends.cloud.mover.ledger import Note
    from airflow_provider.backends.cloud.mover.routes import Bucket


@dataclass(frozen=True)
class Services:
    # From a platform's site and a root_dir, to where the ledger of that volume is kept.
    ledger_note: Callable[[str, str], Note]
    # From a staging_url.
    bucket: Callable[[str], Bucket]
