"""The YAML files that ship with the project: single runs under `runs/`, and whole studies under `studies/`."""

import importlib.resources
from importlib.resources.abc import Traversable
from typing import Literal


def presets(kind: Literal["runs", "studies"]) -> dict[str, Traversable]:
    """Returns the presets of one kind by the names that the commands take, which are their file names less `.yaml`."""
    folder = importlib.resources.files(__name__) / kind
    files = [file for file in folder.iterdir() if file.name.endswith(".yaml")]
    return {file.name.removesuffix(".yaml"): file for file in files}
