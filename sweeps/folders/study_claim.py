"""Keeping a folder to one study at a time. Any number of sweeps of that study may share it.

Each sweep locks a folder of its own, whose name has a hash of its study, and only then looks for those of other
studies. So of two that start together, at least one sees the other.
"""

import contextlib
import hashlib
import json
import random
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import delete_tree, make_folder
from attnres_jax.records.files import LOCK
from sweeps.folders import locks
from sweeps.planning.study import Study

_PREFIX = f"{LOCK}-sweep-"
# Two sweeps that see each other both step back for a random time, after which one is alone.
_TRIES = 4
_LONGEST_PAUSE = 1.0
_SECONDS_BETWEEN_LOOKS = 0.5


@contextlib.contextmanager
def claim_for_study(study: Study, folder: Path) -> Iterator[None]:
    """Keeps other studies out of `folder` for a `with` block.

    Raises:
        UserError: Another study is being swept there.
    """
    own_prefix = f"{_PREFIX}{_study_hash(study)}-"
    for _ in range(_TRIES):
        with _locked_new_folder(folder / f"{own_prefix}{uuid.uuid4().hex}"):
            claims = [path for path in folder.iterdir() if path.name.startswith(_PREFIX)]
            if not any(locks.is_locked(claim) for claim in claims if not claim.name.startswith(own_prefix)):
                yield
                return
        time.sleep(random.uniform(0, _LONGEST_PAUSE))
    raise UserError(
        f"Another study, or this one with other settings, is being swept into {folder}. Let that sweep end or stop "
        f"it, or choose a new folder. One that was killed can count for up to {locks.LEASE_SECONDS:.0f} s more."
    )


@contextlib.contextmanager
def wait_for_lock(folder: Path) -> Iterator[None]:
    """Holds the lock of `folder` for a `with` block, as soon as it is free."""
    while True:
        with locks.lock(folder) as is_ours:
            if is_ours:
                yield
                return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextlib.contextmanager
def _locked_new_folder(folder: Path) -> Iterator[None]:
    make_folder(folder)
    try:
        with wait_for_lock(folder):
            yield
    finally:
        delete_tree(folder)


def _study_hash(study: Study) -> str:
    """Identities stand in for the runs' settings and code, so workers may differ in their paths, meshes and jobs."""
    design = study.config.model_dump(mode="json", exclude={"base", "sizes", "variants", "jobs", "description"})
    runs = sorted((run.name, run.identity) for run in study.reported_runs())
    text = json.dumps([design, study.config.baseline_name, runs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
