import subprocess
import sys

import typer

from sweeps.cli import app


def commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from commands(subcommand)


def test_every_command_and_option_has_help():
    for command in commands(typer.main.get_command(app)):
        assert command.help, command.name
        assert [param.name for param in command.params if not param.help and not param.hidden] == [], command.name


def test_the_command_line_starts_without_the_slow_libraries():
    script = "import sys, sweeps.cli; sys.exit(sorted({'jax', 'pandas', 'matplotlib'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)
