"""Studies whose trials are answered by a formula."""

from sweeps.planning.layering import Document
from sweeps.planning.study import load_study
from sweeps.planning.tuning import tune
from tests.support.helpers import ROOT, SAMPLES

BASE = {
    "model": {"blocks": 1, "width": 8, "heads": 1},
    "data": {"corpus": str(SAMPLES / "store"), "context": 16, "eval_tokens": 512},
    "train": {"batch": 8, "steps": 10},
}
SIZES = {f"w{width}": {"model": {"width": width}} for width in (8, 16, 32)}


def make_study(assignments=(), **values):
    values = {"base": BASE, "sizes": ["a"], "variants": ["prenorm", "block"], **values}
    return load_study(Document("study", values, ROOT), assignments)


def settle(study, loss):
    """Plays the driver, with `loss` in place of training."""
    results = {}
    while True:
        found = tune(study, lambda run: results.get(run.identity))
        new = {run.identity: loss(run) for run in found.trials if run.identity not in results}
        if not new:
            return found
        results.update(new)
