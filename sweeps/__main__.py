"""The entry point `python -m sweeps`, which is the `attnres` command."""

from sweeps.cli.application import main

main()
