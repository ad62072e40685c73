"""Tiny runs that train in the test's own process. Those with the same model share one compiled program."""

from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.records.metrics import read_metrics
from attnres_jax.training import loop
from sweeps.folders import run_files
from sweeps.planning.layering import merge, nest
from sweeps.planning.runs import plan_run
from tests.support.helpers import MICRO, SAMPLES

TINY = {
    "data.corpus": str(SAMPLES / "store"),
    "data.eval_tokens": 256,
    "train.steps": 12,
    "checkpoint": {"every": 4, "keep": 2},
    "logging": {"every": 2, "diagnostics_every": None},
}


def plan(*layers):
    return plan_run(validate(RunConfig, merge(MICRO, nest(TINY), *map(nest, layers))))


def train(folder, *layers, stop_at=None, **options):
    """Trains or resumes, and returns the result, or None after a stop."""
    run = plan(*layers)
    run_files.announce(run, folder)
    measured = loop.train(run.config, run.store, run.account, run.identity, folder, lambda at: at == stop_at, **options)
    return measured and run_files.write_result(run, folder, measured)


def curve(folder):
    return [(line.step, line.loss) for line in read_metrics(folder) if line.loss is not None]


def data_files(part):
    """Which of these files are ever read again depends on how the writes happened to be batched."""
    return sorted(part.glob("**/d/*"))


def flip_bits(part):
    for path in data_files(part):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def truncate(part):
    for path in data_files(part):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
