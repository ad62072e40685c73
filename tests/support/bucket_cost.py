"""Times runs from a disk and from the stand-in for a bucket, in turn: `python -m tests.support.bucket_cost`.

The stand-in adds 50 ms to each request. A "device" step is a tiny model that then sleeps until 30 ms have passed,
which leaves the cores free as an accelerator does. A "cpu" step takes about as long, and computes.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.support.bucket import client_environment

os.environ.update(JAX_PLATFORMS="cpu", NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")
os.environ.update(FSSPEC_GS_TOKEN="anon", FSSPEC_GCS_TOKEN="anon", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")

from attnres_jax.base.paths import locate
from attnres_jax.data import checksums
from attnres_jax.data.corpus import open_corpus
from attnres_jax.parallel import runtime
from attnres_jax.training.loader import Loader
from tests.attnres_jax.training.runs import train
from tests.support.helpers import ROOT, free_port

STEPS = 200
ROUNDS = 3
USUAL = {"train.steps": STEPS, "checkpoint.every": 1000, "logging.every": 10}
CPU = {"model": {"blocks": 3, "width": 104, "heads": 2}, "data.context": 64, "train.batch": 16}
CASES = {
    "cpu, 16 rows, held": CPU,
    "cpu, 16 rows, by ranges": CPU,
    "device, 16 rows, by ranges": {"train.batch": 16},
    "device, 32 rows, by ranges": {"train.batch": 32},
    "device, 64 rows, by ranges": {"train.batch": 64},
}


def step_seconds(case, corpus):
    take = Loader.next_batch
    free_time = 0.0

    def when_the_device_is_free(self, state):
        nonlocal free_time
        time.sleep(max(free_time - time.monotonic(), 0))
        taken = take(self, state)
        free_time = time.monotonic() + (0.03 if case.startswith("device") else 0)
        return taken

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Loader, "next_batch", when_the_device_is_free):
        clock = train(Path(out), USUAL, CASES[case], {"data.corpus": corpus}).clock
    return (clock.steady + clock.data) / clock.steady_steps


def main():
    runtime.configure()
    port = free_port()
    os.environ.update(client_environment(port))
    server = subprocess.Popen([sys.executable, "-I", ROOT / "tests/support/bucket.py", str(port), "0.05"])
    try:
        local = open_corpus("stdlib").folder
        for file in local.iterdir():
            locate(f"gs://study/corpus/{file.name}").write_bytes(file.read_bytes())
        for case in CASES:
            if case.endswith("by ranges"):
                checksums.MOST_HELD_BYTES = 0  # As if the corpus were large.
            pairs = [(step_seconds(case, str(local)), step_seconds(case, "gs://study/corpus")) for _ in range(ROUNDS)]
            ratios = ", ".join(f"{remote / disk:.2f}" for disk, remote in pairs)
            print(f"{case}: {1000 * statistics.median(disk for disk, _ in pairs):.0f} ms from disk; ratios {ratios}")
    finally:
        server.kill()


if __name__ == "__main__":
    main()
