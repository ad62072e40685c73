"""Studies whose trials are answered by a formula."""

import hashlib
import math
import random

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


def random_released_case(seed):
    """Tunes with the released keys on a rough surface, with equal losses, divergence and failures.

    Returns:
        The choices, and a hash of the trials' identities in their order.
    """
    draw = random.Random(seed)
    tuning = {
        "protocol": draw.choice(["baseline", "equal", "equal"]),
        "lrs": draw.sample([0.001, 0.0025, 0.004, 0.01, 0.02, 0.07], draw.randint(3, 5)),
        "seeds": [1000, 1001, 1002][: draw.randint(1, 3)],
        "max_extensions": draw.randint(0, 4),
        "sizes": draw.choice([None, ["w8", "w16"], ["w32", "w8"]]),
    }
    if tuning["protocol"] == "equal":
        tuning["borrow"] = draw.choice([{}, {"full": "block"}, {"prenorm": "full"}])
    study = make_study(sizes=SIZES, variants=["prenorm", "block", "full"], tuning=tuning)
    best = {cell: math.exp(draw.uniform(-9, 0)) for cell in study.cells}
    digits = draw.choice([0, 1, 6])
    risk = draw.choice([0, 0.05, 0.5])
    failure = draw.choice([0, 0, 0.02])

    def loss(run):
        luck = random.Random(run.identity)
        if luck.random() < failure:
            return None
        if luck.random() < risk:
            return math.inf
        distance = math.log(run.config.optimizer.lr / best[run.config.size, run.config.variant])
        return round(3 + 0.1 * distance**2 + 0.2 * luck.random(), digits)

    found = settle(study, loss)
    choices = [f"{size} {variant} {one.lr} {one.basis}" for (size, variant), one in found.choices.items()]
    trials = hashlib.sha256(" ".join(trial.identity for trial in found.trials).encode()).hexdigest()[:12]
    return {"choices": ", ".join(choices), "trials": trials}
