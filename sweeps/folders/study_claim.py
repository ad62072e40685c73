"""Taking a study's folder for a sweep: keeping other studies out, and putting it in order.

Any number of sweeps of one study may share a folder. Each holds a lease on a small folder of its own, whose name has a
hash of its study, and only then looks for those of other studies. So of two that start together, at least one sees the
other.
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
from attnres_jax.records import leases
from attnres_jax.records.files import LOCK
from sweeps.folders.recovery import rebuild_records
from sweeps.folders.study_diff import keep_earlier_results
from sweeps.folders.study_state import StudyState
from sweeps.planning.study import Study

_PREFIX = f"{LOCK}-sweep-"
# Two sweeps that see each other both step back for a random time, after which one is alone.
_TRIES = 4
_LONGEST_PAUSE = 1.0


@contextlib.contextmanager
def claim_for_study(study: Study, folder: Path) -> Iterator[None]:
    """Keeps other studies out of `folder` for a `with` block.

    Raises:
        UserError: Another study is being swept there.
    """
    own_prefix = f"{_PREFIX}{_study_hash(study)}-"
    for _ in range(_TRIES):
        with _new_claim(folder / f"{own_prefix}{uuid.uuid4().hex}"):
            if all(claim.name.startswith(own_prefix) for claim in _live_claims(folder)):
                yield
                return
        time.sleep(random.uniform(0, _LONGEST_PAUSE))
    raise UserError(
        f"Another study, or this one with other settings, is being swept into {folder}. Let that sweep end or stop "
        "it, or choose a new folder. One that was killed on another host can count for up to "
        f"{leases.LEASE_SECONDS:.0f} s more."
    )


def put_in_order(state: StudyState) -> None:
    """Mends the records of runs that are done, and keeps the earlier results if the study has changed.

    One host calls it, once `state` knows the results and before the manifest of the last sweep is replaced. A run that
    is not done is mended by the worker that takes it up.
    """
    for run in state.tuning.trials + state.settled_runs():
        if state.is_done(run):
            rebuild_records(run, state.folder_of(run))
    keep_earlier_results(state)


@contextlib.contextmanager
def _new_claim(claim: Path) -> Iterator[None]:
    make_folder(claim)
    try:
        with leases.wait_for(claim):
            yield
    finally:
        with contextlib.suppress(FileNotFoundError):  # Another sweep may be deleting it too.
            delete_tree(claim)


def _live_claims(folder: Path) -> list[Path]:
    """Returns the claims that are held, and deletes those that killed sweeps have left."""
    claims = [path for path in folder.iterdir() if path.name.startswith(_PREFIX)]
    for claim in claims:
        # An empty one is just being made. Taking the lease of any other tells a frozen owner that it has lost it.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if any(claim.iterdir()):
                with leases.hold(claim) as is_abandoned:
                    if is_abandoned:
                        delete_tree(claim)
    return [claim for claim in claims if leases.is_held(claim)]


def _study_hash(study: Study) -> str:
    """Identities stand in for the runs' settings and code, so workers may differ in their paths, meshes and jobs."""
    design = study.config.model_dump(mode="json", exclude={"base", "sizes", "variants", "jobs", "description"})
    runs = sorted((run.name, run.identity) for run in study.reported_runs())
    text = json.dumps([design, study.config.baseline_name, runs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
