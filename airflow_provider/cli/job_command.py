"""Tell apart our flags, sbatch's flags, and the job's own command."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import click

# The job's flags that were given, by name. "sbatch_words" and "words" hold sbatch's flags and the command.
JobFlags = Mapping[str, Any]


@dataclass(frozen=True)
class Split:
    ours: list[str] = field(default_factory=list)
    for_sbatch: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)


class JobCommand(click.Command):
    """click's own way with unknown flags reads letters of their values as short flags, and loses `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            ctx.ignore_unknown_options = ctx.allow_extra_args = True
            return super().parse_args(ctx, args)
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        has_value = {name: not option.is_flag for option in options for name in option.opts}
        split = split_words(args, has_value)
        if "--cmd" in has_value:
            left = super().parse_args(ctx, split.ours)
        else:
            left = super().parse_args(ctx, [*split.ours, "--", *split.command])
        ctx.params.setdefault("job", {})["sbatch_words"] = split.for_sbatch
        if "--cmd" in has_value:
            ctx.params["job"]["words"] = split.command
        return left


def split_words(words: Sequence[str], has_value: Mapping[str, bool]) -> Split:
    """`has_value` holds our flags. The command starts after `--`, or at the first word that is no flag."""
    spellings = {_plain(name): name for name in has_value}
    split, left, doubt = Split(), deque(words), None
    while left and left[0] != "--" and _is_flag(left[0]):
        word = left.popleft()
        name, equals, value = word.partition("=")
        if ours := spellings.get(_plain(name)):
            split.ours.append(ours + equals + value)
            if has_value[ours] and not equals and left:
                split.ours.append(left.popleft())
            continue
        if "--dry-run" in has_value and get_close_matches(_plain(name)[2:], ["dryrun"], cutoff=0.65):
            # Where there is no sbatch to refuse it, the job would start.
            raise click.NoSuchOption(name, possibilities=["--dry-run"])
        split.for_sbatch.append(word)
        if re.fullmatch(r"--[^=]+|-.", word) and left and not _is_flag(left[0]):
            doubt = (word, left.popleft())
            split.for_sbatch.append(doubt[1])
    has_mark = bool(left) and left[0] == "--"
    has_text = any(word.partition("=")[0] == "--cmd" for word in split.ours)
    needs_command = "--cmd" in has_value and not has_text and not {"-h", "--help"} & {*split.ours}
    if doubt and not has_mark and (left or needs_command):
        raise click.UsageError(
            f"{doubt[0]} is not a flag of gpujobs, so it goes to sbatch, and {doubt[1]!r} may be its value "
            "or the start of the command. Put -- before the command."
        )
    split.command.extend(list(left)[has_mark:])
    return split


def _is_flag(word: str) -> bool:
    return re.match(r"-[^0-9]", word) is not None


def _plain(name: str) -> str:
    """--dry_run and --dryrun must not go to sbatch, and start the job."""
    return "--" + re.sub("[-_]", "", name).lower() if name.startswith("--") else name
