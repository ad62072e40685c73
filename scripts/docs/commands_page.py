"""The reference of the commands, from the definitions behind `--help`."""

from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperArgument, TyperGroup

from sweeps.cli import app

INTRODUCTION = """\
# Commands

Results go to stdout, and progress and warnings to stderr. `attnres --version` prints the version, and every command
takes `--help`.

| Exit status | Meaning |
|---|---|
| 0 | Done. |
| 1 | A reported run did not finish, a check failed, or the disk failed. |
| 2 | A mistake in the input, or a damaged record, whose file is named. |
| 130, 143 | Stopped by Ctrl-C or SIGTERM. The message says if a run could not save. |
"""


def page() -> str:
    return "\n".join([INTRODUCTION, *_sections("attnres", typer.main.get_command(app))])


def _sections(name: str, command: Any) -> Iterator[str]:
    if isinstance(command, TyperGroup):
        for subname, subcommand in command.commands.items():
            yield from _sections(f"{name} {subname}", subcommand)
        return
    rows = [_row(parameter) for parameter in command.params if not parameter.hidden]
    lines = [f"## {name}", "", command.help, "", "| Argument | Default | Meaning |", "|---|---|---|", *rows]
    yield "\n".join(lines) + "\n"


def _row(parameter: Any) -> str:
    if isinstance(parameter, TyperArgument):
        spelling = parameter.metavar or str(parameter.name).upper()
    else:
        spelling = " ".join([*parameter.opts, parameter.metavar or ""]).strip()
    # A bar would end the table's cell.
    spelling = spelling.replace("|", "` or `")
    return f"| `{spelling}` | {_default(parameter)} | {parameter.help or ''} |"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.default is None or parameter.default is False or parameter.default == "":
        return ""
    return f"`{parameter.default}`"
