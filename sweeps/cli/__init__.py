"""The `attnres` command. Each command parses its arguments, calls one function and prints the result."""

# Installed scripts call `sweeps.cli:main`. A command imports what it needs only when it runs.
from sweeps.cli.application import app, main

__all__ = ["app", "main"]
