"""Telling edited code from the code that a folder's runs were trained with.

Each run keeps a fingerprint of its code (`attnres_jax/records/code.py`). If the present code matches a stored one, its
runs have that one's *revision*. Otherwise they get the next number, and with it new identities. So an edit is a change
of the study like any other: its runs are trained anew, the old ones stay, and undoing it finds them again.

A worker on the CPU takes the fingerprints, since its caller must start no JAX backend.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import cache_folder, write_text
from attnres_jax.config import RunConfig
from attnres_jax.parallel import hosts
from attnres_jax.records.code import CodeRecord, Fingerprint, source_hash
from attnres_jax.records.files import CheckedRecord, DamagedRecordError
from attnres_jax.records.study import run_folders
from attnres_jax.training.fingerprint import CHOICES_OF_OPTIMIZER, Probe, probe_of
from sweeps.planning import identity
from sweeps.planning.runs import Run, former_identities
from sweeps.planning.study import Study
from sweeps.process.stop_request import StopRequest
from sweeps.running.probes import ask_worker
from sweeps.running.protocol import Order

# The programs are tiny, so optimising them would take longer than it saves.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", hosts.COORDINATOR: "", "XLA_FLAGS": "--xla_backend_optimization_level=0"}


class Fingerprints(CheckedRecord):
    """A worker's answer, and an entry of the cache."""

    fingerprints: list[Fingerprint]


class Revisions:
    """Gives runs the revision that the present code has among the runs in `folders`."""

    def __init__(self, folders: Sequence[Path], stop: StopRequest) -> None:
        records = (CodeRecord.read_if_intact(folder) for folder in folders)
        self._stored = [record for record in records if record is not None]
        self._present: dict[str, CodeRecord] = {}
        self._stop = stop
        self._with_former_identity = former_identities(folders)

    def prepare(self, runs: Iterable[Run]) -> None:
        """Takes the fingerprints of many runs at once, which saves starting a worker for each."""
        configs = {subject: run.config for run in runs if (subject := _subject(run)) not in self._present}
        for subject, fingerprint in zip(configs, fingerprints_of(list(configs.values()), self._stop), strict=True):
            self._present[subject] = self._record(subject, fingerprint)

    def assign(self, run: Run) -> Run:
        """Returns the run with its revision, and with the record that it will store."""
        subject = _subject(run)
        if subject not in self._present:
            self.prepare([run])
        code = self._present[subject]
        return self._with_former_identity(dataclasses.replace(run, revision=code.revision, code=code))

    def _record(self, subject: str, present: Fingerprint) -> CodeRecord:
        stored = [record for record in self._stored if record.subject == subject]
        for record in stored:
            if record.fingerprint.matches(present):
                # The first numbers stay, so that small edits cannot add up unseen.
                fingerprint = present.model_copy(update={"numbers": record.fingerprint.numbers})
                return record.model_copy(update={"fingerprint": fingerprint})
        revision = max((record.revision + 1 for record in stored), default=0)
        return CodeRecord(subject=subject, revision=revision, fingerprint=present)


def with_revisions(study: Study, folder: Path, stop: StopRequest) -> Study:
    """Returns the study with runs whose identities, in this folder, stand for the present code."""

    @functools.cache  # It waits for the first run that is asked for, so that a wrong folder is refused at once.
    def revisions() -> Revisions:
        of_folder = Revisions(run_folders(folder), stop)
        of_folder.prepare(study.cells.values())
        return of_folder

    return dataclasses.replace(study, with_code=lambda run: revisions().assign(run), _runs={})


def check_unedited(run: Run, folder: Path, loaded_source: str, stop: StopRequest) -> None:
    """Refuses to train an announced run, if the code has been edited since. A job may wait in a queue for days.

    Args:
        run: The run.
        folder: Its folder.
        loaded_source: `source_hash` when this process started.
        stop: Ends the wait for a fingerprint.
    """
    stored = CodeRecord.read_if_intact(folder)
    if stored is None or stored.fingerprint.has_files(loaded_source):
        return
    (present,) = fingerprints_of([run.config], stop)
    if not stored.fingerprint.matches(present):
        raise UserError(f"{run.name}: the code has been edited since the run was planned. Sweep again.")


def fingerprints_of(configs: Sequence[RunConfig], stop: StopRequest) -> list[Fingerprint]:
    """Returns the fingerprint of each run under the code that is on the disk now."""
    probes = [probe_of(config) for config in configs]
    plugins = {probe: config.active_plugins for probe, config in zip(probes, configs, strict=True)}
    found: dict[Probe, Fingerprint] = {}
    # As in training, a process serves one set of plugins.
    for paths, group in itertools.groupby(sorted(plugins, key=plugins.__getitem__), key=plugins.__getitem__):
        # A plugin may read any file, so its fingerprint is never cached.
        take = _ask if paths else _from_cache_or_ask
        found |= take(list(group), stop)
    return [found[probe] for probe in probes]


def _from_cache_or_ask(probes: list[Probe], stop: StopRequest) -> dict[Probe, Fingerprint]:
    source = source_hash()
    found = {probe: cached for probe in probes if (cached := _read_cache(source, probe)) is not None}
    for probe, fingerprint in _ask([probe for probe in probes if probe not in found], stop).items():
        write_text(_cache_file(fingerprint.source, probe), Fingerprints(fingerprints=[fingerprint]).to_text())
        found[probe] = fingerprint
    return found


def _read_cache(source: str, probe: Probe) -> Fingerprint | None:
    try:
        cached = Fingerprints.read_file(_cache_file(source, probe))
    except DamagedRecordError:
        return None
    return None if cached is None else cached.fingerprints[0]


def _cache_file(source: str, probe: Probe) -> Path:
    key = hashlib.sha256(json.dumps([source, jax.__version__, probe]).encode()).hexdigest()
    return cache_folder("fingerprints") / f"{key}.json"


def _ask(probes: list[Probe], stop: StopRequest) -> dict[Probe, Fingerprint]:
    if not probes:
        return {}
    failure = "A tiny model with the runs' settings could not be trained"
    answer = ask_worker(Fingerprints, Order(kind="fingerprint", subjects=probes), stop, failure, _ENVIRONMENT)
    return dict(zip(probes, answer.fingerprints, strict=True))


def _subject(run: Run) -> str:
    """Hashes those defining settings that a fingerprint depends on, so that runs of one identity share it."""
    settings = identity.defining_settings(run.config, run.account.steps, {})
    prefixes = ("model.", "residual.", "data.context", *(f"optimizer.{key}" for key in CHOICES_OF_OPTIMIZER))
    chosen = {key: value for key, value in settings.items() if key.startswith(prefixes)}
    return identity.identity(chosen | run.plugin_entries)
