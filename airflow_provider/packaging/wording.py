"""Sizes and lists of paths, as messages show them."""

from collections.abc import Sequence

_MOST_PATHS = 5


def show_size(size: float) -> str:
    for unit in ("bytes", "KB", "MB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{size:.1f} GB"


def show_paths(paths: Sequence[str]) -> str:
    shown = ", ".join(map(repr, paths[:_MOST_PATHS]))
    return f"{shown} and {len(paths) - _MOST_PATHS:,} more" if len(paths) > _MOST_PATHS else shown
