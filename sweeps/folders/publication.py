"""The part of a publication that trains it again: `study.yaml`, and the plugins that it lists.

The file is made from the records of the reported runs, and not from the author's study file. So it has what `--set`
and tuning chose too. Making it runs no plugin.
"""

import glob
import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import file_hash
from attnres_jax.base.settings import Mark, Settings, section_of, with_former_defaults
from attnres_jax.config import BUDGET_KEYS, STDLIB, RunConfig
from attnres_jax.records.code import CodeRecord
from attnres_jax.records.files import FORMAT
from attnres_jax.records.plugins import plugins_of
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.study import RUNS, PlannedRun, StudyManifest
from attnres_jax.residuals import registry
from sweeps.planning import identity
from sweeps.planning.expansion import AXES, Cell
from sweeps.planning.layering import Tree, flatten, nest
from sweeps.planning.yaml_files import dump_yaml

STUDY_FILE = "study.yaml"
_HEADER = f"""\
# This trains the published runs again, at the values that they had, and tunes nothing:
#   attnres sweep {STUDY_FILE} --out DIR
"""
_ON_DATA = "# Put or link the data at the paths under data/, or name them with --set. The sweep says if they differ.\n"
_SCHEME = "residual.scheme"
_LENGTHS = tuple(f"train.{key}" for key in BUDGET_KEYS)


def study_files(study_folder: Path) -> dict[str, bytes]:
    """Returns `study.yaml` and the plugins of a finished study, by their paths in a publication."""
    manifest = StudyManifest.read(study_folder)
    assert manifest is not None
    files = _Files()
    cells: dict[Cell, Tree] = {}
    results = []
    identities = []
    for run in manifest.runs:
        folder, record, result = _records_of(study_folder, run)
        results.append(result)
        identities.append(_identity_elsewhere(record))
        if (run.size, run.variant) not in cells:
            cells[run.size, run.variant] = files.relocate(_settings(record, run, manifest), folder, record)

    design = manifest.model_dump(include={"seeds", "baseline", "budgets", "horizons", "allow_mismatch", "report"})
    design |= manifest.model_dump(include={"tokens_per_param_range"}) | {"jobs": "auto"}
    published = {
        "fingerprints": _distinct_values(result.fingerprints for result in results),
        "versions": _distinct_values(result.versions for result in results),
        "identities": list(dict.fromkeys(identities)),
    }
    study: Tree = {"format": FORMAT, "name": manifest.name, "description": manifest.description}
    study |= _in_layers(cells, manifest) | design | {"published": published}
    text = _HEADER + _ON_DATA * files.has_data + dump_yaml({key: value for key, value in study.items() if value})
    return {STUDY_FILE: text.encode(), **files.contents}


def _records_of(study_folder: Path, run: PlannedRun) -> tuple[Path, RunRecord, Result]:
    folder = study_folder / RUNS / str(run.folder)
    record, result = RunRecord.read(folder), Result.read(folder)
    if record is None or result is None:
        raise UserError(f"{folder} has lost its records. Sweep the study again, which rebuilds them.")
    return folder, record, result


def _identity_elsewhere(record: RunRecord) -> str:
    """Returns the identity that a run has in a new folder, which has seen no edits of the code."""
    local = {identity.REVISION, *identity.former_entries(record.defining_settings)}
    return identity.identity({key: value for key, value in record.defining_settings.items() if key not in local})


def _settings(record: RunRecord, run: PlannedRun, manifest: StudyManifest) -> Tree:
    """Returns what a study file must say for this run, by dotted key."""
    residual = {"scheme": record.config["variant"], **record.config["residual"]}
    if built_in := registry.BUILT_IN.get(residual["scheme"]):
        residual = with_former_defaults(built_in.settings_class, residual)
    stored = record.config | {"residual": residual}
    settings = _stated(RunConfig, {key: value for key, value in stored.items() if key not in AXES})
    # A value that was chosen is stated even if it is the default.
    settings |= run.settings | {"optimizer.lr": record.lr}
    if manifest.horizons:
        settings.pop("train.tokens_per_param", None)
    if manifest.budgets:
        settings.pop("train.flops", None)
    return settings


def _stated(section: type[Settings], stored: Mapping[str, Any], prefix: str = "") -> Tree:
    """Leaves out the defaults, and all that suited only the author's machine."""
    stated: Tree = {}
    for name, value in stored.items():
        field = section.model_fields[name]
        if Mark.OUTSIDE_IDENTITY in field.metadata:
            continue
        if inner := section_of(field):
            stated |= _stated(inner, value, f"{prefix}{name}.")
        elif value != field.get_default(call_default_factory=True):
            is_nested = isinstance(value, dict) and name != "mixture"
            stated |= flatten({prefix + name: value}) if is_nested else {prefix + name: value}
    return stated


def _in_layers(cells: Mapping[Cell, Tree], manifest: StudyManifest) -> Tree:
    """Puts each setting into the widest layer whose runs all have it."""
    rest = {cell: dict(settings) for cell, settings in cells.items()}

    def take_shared(among: list[Cell], is_variant: bool = False) -> Tree:
        first, *others = (rest[cell] for cell in among)
        texts = [{key: json.dumps(value) for key, value in other.items()} for other in others]
        shared = {
            key: value
            for key, value in first.items()
            if all(text.get(key) == json.dumps(value) for text in texts)
            and (key != _SCHEME or is_variant)
            # Only a cell can say otherwise than the study's horizons or budgets.
            and not (key in _LENGTHS and (manifest.horizons or manifest.budgets))
        }
        for cell in among:
            rest[cell] = {key: value for key, value in rest[cell].items() if key not in shared}
        return nest(shared)

    def model_of(cell: Cell) -> str:
        return cell[0].rpartition("@")[0] if manifest.horizons or manifest.budgets else cell[0]

    layers: Tree = {"base": take_shared(list(cells)), "sizes": {}, "variants": {}, "cells": {}}
    for model in dict.fromkeys(map(model_of, cells)):
        layers["sizes"][model] = take_shared([cell for cell in cells if model_of(cell) == model])
    for variant in manifest.variants:
        layers["variants"][variant] = take_shared([cell for cell in cells if cell[1] == variant], is_variant=True)
    for (size, variant), settings in rest.items():
        if settings:
            layers["cells"].setdefault(size, {})[variant] = settings
    return layers


def _distinct_values(mappings: Iterable[Mapping[str, str]]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for key, value in dict.fromkeys(item for mapping in mappings for item in mapping.items()):
        values.setdefault(key, []).append(value)
    return values


class _Files:
    """Gives the files that runs name their places in the publication, which tell nothing of the author's machine."""

    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}
        self._parents: dict[str, list[str]] = {"data": [], "plugins": []}

    @property
    def has_data(self) -> bool:
        return bool(self._parents["data"])

    def relocate(self, settings: Tree, folder: Path, record: RunRecord) -> Tree:
        """Returns a run's settings with the paths of the publication, and takes in its plugins."""
        moved = {key: self._data(settings[key]) for key in ("data.corpus", "train.init_from") if key in settings}
        relocated: Tree = {key: value for key, value in settings.items() if key != "plugins"} | moved
        if "data.mixture" in settings:
            relocated["data.mixture"] = {self._data(path): weight for path, weight in settings["data.mixture"].items()}
        if plugins := plugins_of(folder, record):
            relocated["plugins"] = []
            for plugin in plugins:
                source = plugin.read(plugin.copy_in(folder)) or plugin.read(plugin.original)
                if source is None:
                    raise UserError(f"{folder} has lost its copy of {plugin.original}. Sweep the study again.")
                place = self._place("plugins", str(plugin.original.parent), plugin.original.name)
                self.contents[place] = source
                relocated["plugins"].append(place)
            self._take_helpers(folder, [plugin.original.parent for plugin in plugins])
        return relocated

    def _take_helpers(self, folder: Path, plugin_folders: list[Path]) -> None:
        """The modules that a plugin imports are not stored with a run, but their hashes are."""
        code = CodeRecord.read_if_intact(folder)
        for path, sha256 in (code.fingerprint.helpers if code else {}).items():
            helper = Path(path)
            parent = next((one for one in plugin_folders if helper.is_relative_to(one.resolve())), None)
            if parent is None:
                warn(f"A plugin imports {helper}, which does not lie beside it, and is not published.")
            elif file_hash(helper) != sha256:
                warn(f"A plugin imports {helper}, which has changed or gone since the sweep, and is not published.")
            else:
                name = helper.relative_to(parent.resolve()).as_posix()
                self.contents[self._place("plugins", str(parent), name)] = helper.read_bytes()

    def _data(self, location: str) -> str:
        """Keeps the last name of a path, and of a pattern all from the folder in which it starts."""
        if location == STDLIB:
            return location
        parts = PurePosixPath(location).parts
        plain = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        start = max(plain - 1, 1)
        return self._place("data", "/".join(parts[:start]), "/".join(parts[start:]))

    def _place(self, kind: str, parent: str, name: str) -> str:
        """What lay in different folders gets different ones, as their names may be alike."""
        parents = self._parents[kind]
        if parent not in parents:
            parents.append(parent)
        number = parents.index(parent) + 1
        return f"{kind}/{name}" if number == 1 else f"{kind}/{number}/{name}"
