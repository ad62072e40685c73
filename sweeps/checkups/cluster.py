"""The doctor's checks of what a sweep on a cluster needs beyond one run: shares of a host, leases and the corpus."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnres_jax.data import batches
from attnres_jax.parallel import hosts
from attnres_jax.records import leases
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.process.stop_request import StopRequest
from sweeps.running.survey import ask_for_survey, try_share


def check_shares() -> dict[str, Any]:
    """Starts a process on each single device, as `jobs` would. This process must not hold the devices yet."""
    if hosts.in_group():
        return {"status": "skipped", "detail": "a group of hosts trains one run at a time"}
    stop = StopRequest()
    machine = ask_for_survey(stop).machine()
    if machine.platform == "cpu" or machine.units == 1:
        return {"status": "skipped", "detail": "there are no accelerators to divide"}
    fault = try_share(machine, 1, stop)
    if fault is not None:
        return {"status": "warning", "detail": fault}
    return {"status": "ok", "detail": f"a process starts on each of {machine.describe(machine.units)}"}


def check_lease(folder: Path) -> dict[str, Any]:
    """All hosts try to create one new lease, twice each. The storage must let exactly one try succeed."""
    winners = sum(hosts.from_all(sum(leases.create_first(folder) for _ in range(2))))
    if winners != 1:
        return {"status": "failed", "detail": f"{winners} tries got one lease, so workers would not keep apart"}
    if not all(hosts.from_all(leases.is_held(folder))):
        return {"status": "failed", "detail": "not every host sees a new lease"}
    return {"status": "ok", "detail": "of several tries for one lease, one succeeded"}


def check_corpus(source: str, assignments: Sequence[str]) -> dict[str, Any]:
    """Loads a study as its sweep would on this host, and reads the first batch of its largest run."""
    study = load_study(read_document(source, ["studies"]), assignments)
    run = max(study.cells.values(), key=lambda run: run.account.tokens)
    assert run.store is not None
    context = run.config.data.context
    windows = batches.training_windows(run.store, context, run.config.train.batch, run.config.seed)[0]
    start = time.perf_counter()
    run.store.read("train", windows * context, context + 1)
    seconds = time.perf_counter() - start
    tokens = run.store.lengths["train"]
    detail = f"{tokens:,} training tokens, and {len(windows)} rows of them read in {1000 * seconds:.0f} ms"
    return {"status": "ok", "detail": detail, "values": {"tokens": tokens, "seconds": seconds}}
