"""The YAML files that ship with the project, by name."""

import importlib.resources
from importlib.resources.abc import Traversable
from typing import Literal


def presets(kind: Literal["runs", "studies"]) -> dict[str, Traversable]:
    folder = importlib.resources.files(__name__) / kind
    return {file.name.removesuffix(".yaml"): file for file in folder.iterdir() if file.name.endswith(".yaml")}
