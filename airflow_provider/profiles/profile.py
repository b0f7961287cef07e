"""A profile as a Python value. DAG files import this module, so it reads no file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, init=False, repr=False)
class Profile:
    """Defaults for jobs: `settings` on top of `base`, which is a file or another profile.

    The settings are the keys of a profile file. See docs/profiles.md.
    """

    base: "Reference | None"
    settings: Mapping[str, Any]

    def __init__(self, base: "Reference | None" = None, /, **settings: Any) -> None:
        object.__setattr__(self, "base", base)
        object.__setattr__(self, "settings", settings)

    def copy(self, **changes: Any) -> "Profile":
        """Dicts are merged, `None` removes a setting, and anything else replaces it."""
        return Profile(self, **changes)

    def __repr__(self) -> str:
        # Airflow shows this among a task's rendered templates, and a value may be a secret.
        words = [*([repr(self.base)] if self.base else []), *(f"{name}=..." for name in self.settings)]
        return f"Profile({', '.join(words)})"


Reference = Profile | str | os.PathLike[str]
