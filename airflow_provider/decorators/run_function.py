"""Call the function in call.json, beside this file, and write what rank 0 returns to JOB_RESULT_FILE.

This runs in the job, where there is no Airflow. It must stay valid for Python 3.8.
"""

from __future__ import annotations
import __future__

import ast
import base64
import json
import linecache
import os
import sys
import time
import traceback
from datetime import date, datetime, timedelta
from pathlib import Path
from types import CoroutineType, ModuleType, TracebackType
from typing import Any

MODULE = "gpujobs_function"
DECODERS: dict[str, Any] = {
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": base64.b64decode,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "path": Path,
}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if isinstance(value, dict):
        [(kind, content)] = value.items()
        return DECODERS[kind](decode(content))
    return value


def parse(source: str, file: str, line: int) -> Any:
    """The definition, at the lines that it has in the DAG file."""
    # Removing the indentation would change the strings that span lines.
    text = "\n" * (line - 2) + "if True:\n" + source if source[0].isspace() else "\n" * (line - 1) + source
    linecache.cache[file] = (len(text), None, [each + "\n" for each in text.split("\n")], file)
    try:
        node = ast.parse(text, file).body[0]
    except SyntaxError:
        print(f"The job's Python, {sys.version.split()[0]}, cannot read the function.", file=sys.stderr)
        raise
    return node.body[0] if isinstance(node, ast.If) else node


def define(call: dict[str, Any], origin: dict[str, Any]) -> Any:
    """Annotations and defaults may name what only the DAG file has, so neither is evaluated."""
    node = parse(call["source"], origin["file"], origin["line"])
    signature, defaults = node.args, {name: decode(value) for name, value in call["defaults"].items()}
    positional, by_name = [*signature.posonlyargs, *signature.args], signature.kwonlyargs
    for parameter in filter(None, [*positional, *by_name, signature.vararg, signature.kwarg]):
        parameter.annotation = None
    node.returns, signature.defaults, signature.kw_defaults = None, [], [None] * len(by_name)
    flags = __future__.annotations.compiler_flag if call["postpones_annotations"] else 0
    module = sys.modules[MODULE] = ModuleType(MODULE)
    exec(compile(ast.Module([node], []), origin["file"], "exec", flags, dont_inherit=True), vars(module))
    function = getattr(module, node.name)
    function.__defaults__ = tuple(defaults[each.arg] for each in positional if each.arg in defaults)
    function.__kwdefaults__ = {each.arg: defaults[each.arg] for each in by_name if each.arg in defaults}
    return function


def run(function: Any, call: dict[str, Any]) -> Any:
    value = function(*decode(call["args"]), **{name: decode(each) for name, each in call["kwargs"].items()})
    if not isinstance(value, CoroutineType):
        return value
    import asyncio

    return asyncio.run(value)


def is_rank_zero() -> bool:
    # A cloud may set RANK for a whole pod, so it counts only where torchrun has set it.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.environ["RANK"] == "0"
    return os.environ["JOB_RANK"] == os.environ.get("LOCAL_RANK", "0") == "0"


def plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def write_result(value: Any, path: Path) -> None:
    try:
        text = json.dumps(value, default=plain, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        cause = f"{error}; return text, numbers, lists and dicts, or save it and return its path"
        path.write_text(json.dumps({"gpujobs_cannot_return": cause}))
        sys.exit(f"The function's return value cannot travel: {cause}.")
    path.write_text(text)


def show_error(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Python's own hook would look for the DAG file on disk, and show this file's frames."""
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(kind, error, frames))
    sys.stderr.write(text)
    # torchrun ends the log with a summary of its own, which quotes this file.
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": text, "timestamp": str(int(time.time()))}
        report = {"message": {"message": f"{kind.__name__}: {error}", "extraInfo": details}}
        Path(path).write_text(json.dumps(report))


def main() -> None:
    call, origin = (
        json.loads(Path(__file__).with_name(name).read_text()) for name in ("call.json", "origin.json")
    )
    # Read first, since the function may change the environment.
    result_file = Path(os.environ["JOB_RESULT_FILE"]) if is_rank_zero() else None
    sys.path.insert(0, os.environ["JOB_CODE_DIR"])
    sys.excepthook = show_error
    value = run(define(call, origin), call)
    if result_file and value is not None:
        write_result(value, result_file)


if __name__ == "__main__":
    main()
