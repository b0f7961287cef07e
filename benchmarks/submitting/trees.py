"""The code that is submitted: git repositories of PyTorch's Python files."""

import shutil
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from harness.machine import cache_entry, run

_SETTINGS = ("user.name=bench", "user.email=bench@example.com", "gc.auto=0")


@dataclass(frozen=True)
class Tree:
    path: Path
    files: int
    size: int

    def __str__(self):
        return f"{self.files:,} files, {self.size / 1e6:.1f} MB"

    def edit_one_line(self):
        with next(self.path.glob("*/nn/modules/linear.py")).open("a") as file:
            file.write("# One more line.\n")
        _git(self.path, "commit", "--all", "--message=Edit a line")


def clone_tree(path, copies):
    with cache_entry(f"bench-tree-{metadata.version('torch')}-{copies}") as origin:
        if not (origin / "complete").exists():
            _make_origin(origin, copies)
        _git("/", "clone", origin, path)
    # git reads anew each file that is as young as its index.
    time.sleep(1)
    _git(path, "status")
    sizes = [file.stat().st_size for file in path.glob("copy*/**/*.py")]
    return Tree(path, len(sizes), sum(sizes))


def _make_origin(origin, copies):
    shutil.rmtree(origin, ignore_errors=True)
    sources = [file for file in metadata.files("torch") if file.parts[0] == "torch" and file.suffix == ".py"]
    for copy in range(copies):
        for file in sources:
            target = origin.joinpath(f"copy{copy}", *file.parts[1:])
            target.parent.mkdir(parents=True, exist_ok=True)
            # No two copies may share a file's contents, or the store would keep only one.
            target.write_bytes(file.read_binary() + (b"# Copy %d\n" % copy if copy else b""))
    _git(origin, "init")
    _git(origin, "add", ".")
    _git(origin, "commit", "--message=Add the tree")
    # Packed like any clone, but without deltas between the copies.
    _git(origin, "repack", "-ad", "--window=0")
    for directory in origin.glob("copy*"):
        shutil.rmtree(directory)
    (origin / "complete").touch()


def _git(directory, *arguments):
    run("git", *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments, cwd=directory)
