"""A study's folder with invented losses, written through the records that a sweep writes."""

import functools
import hashlib
import itertools
import math

import numpy as np

from attnres_jax.records.run import Result, RunFacts, RunRecord
from attnres_jax.records.study import RUNS, ChosenRate, PlannedRun, StudyManifest
from tests.support.branch_simulation import law
from tests.support.helpers import SAMPLES

PARAMS = {"s": 50_000_000, "m": 100_000_000, "l": 200_000_000, "xl": 400_000_000}
DECAY = "optimizer.weight_decay"
QUERIES = "optimizer.queries.lr_scale"
BLOCK_SIZE = "residual.sublayers_per_block"
# The reported runs of a variant lie this far from its law, by seed. Their deviation is 0.004.
SEED_NOISE = {"prenorm": (-0.004, 0.0, 0.004), "block": (0.0, -0.004, 0.004)}


@functools.cache
def _template():
    (folder,) = SAMPLES.glob("study/runs/long-block-*")
    return Result.read(folder)


class InventedStudy:
    """Collects runs and trials in `folder`. `write` ends it with the manifest."""

    def __init__(self, folder):
        self.folder = folder
        self.runs = []
        self.trials = []
        self.choices = []

    def add(self, variant, model, seed, loss, *, horizon=None, lr=0.01, settings=None, is_trial=False, **measured):
        """Adds a run. A loss of infinity has diverged, and one of None has no result."""
        template = _template()
        size = f"{model}@{horizon:g}" if horizon else model
        tokens = int(PARAMS[model] * (horizon or 20))
        facts = template.model_dump(include=set(RunFacts.model_fields), exclude_unset=True)
        facts |= {"variant": variant, "size": size, "seed": seed, "lr": lr, "epochs": 0.1}
        facts |= {"params": PARAMS[model], "tokens": tokens, "flops": 6.0 * PARAMS[model] * tokens}
        facts["steps"] = measured.get("steps", facts["steps"])
        if horizon:
            facts |= {"horizon": horizon, "trunk": f"{variant}{model}{seed}"}
        identity = hashlib.sha256(repr((variant, size, seed, lr, settings)).encode()).hexdigest()[:12]
        planned = PlannedRun(**facts, folder=f"{model}-{variant}-seed{seed}-{identity}", settings=settings or {})
        (self.trials if is_trial else self.runs).append(planned)

        folder = self.folder / RUNS / planned.folder
        folder.mkdir(parents=True, exist_ok=True)
        config = template.model_dump()["config"]
        for key, value in (settings or {}).items():
            *sections, name = key.split(".")
            functools.reduce(dict.__getitem__, sections, config)[name] = value
        header = {**facts, "identity": identity, "vocabulary": template.vocabulary, "config": config}
        RunRecord(**header, defining_settings={}).write(folder)
        if loss is not None:
            outcome = {"status": "diverged", "val_loss": None} if loss == math.inf else {"val_loss": float(loss)}
            fields = template.model_dump(exclude_unset=True) | header | outcome | {"seconds": facts["flops"] / 1e15}
            Result(**(fields | measured)).write(folder)
        return folder

    def write(self, **fields):
        """Writes the manifest, and returns the folder."""
        variants = {run.variant: {} for run in self.runs}
        own = {"runs": self.runs, "trials": self.trials, "learning_rates": self.choices, "variants": variants}
        manifest = StudyManifest.read(SAMPLES / "study").model_dump(exclude_unset=True)
        StudyManifest(**(manifest | own | fields)).write(self.folder)
        return self.folder


def planted_loss(variant, model, seed, gain=1.25, horizon=20):
    params = PARAMS[model] * (1 if variant == "prenorm" else math.sqrt(gain))
    noise = np.roll(SEED_NOISE.get(variant, SEED_NOISE["block"]), list(PARAMS).index(model))
    return law(params, params * horizon) + noise[seed]


def plain_study(folder, measured=lambda variant, model, seed: {}, gain=1.25):
    """Two variants at four sizes and three seeds. `measured` gives further fields of each result."""
    study = InventedStudy(folder)
    for place in itertools.product(SEED_NOISE, PARAMS, range(3)):
        study.add(*place, planted_loss(*place, gain), **measured(*place))
    return study.write()


def timed(variant, model, seed, *, slowdown=1.0, load=1.0, setups=("a chip",), **fields):
    """The fields of a run that recorded its conditions. Block's steps take `slowdown` times as long."""
    seconds = 120 * PARAMS[model] ** 2 / 1e15 * load * (slowdown if variant == "block" else 1)
    clock = _template().clock.to_json() | {"setups": list(setups), "reference": 0.2 * load, "reference_calls": 20}
    return {"seconds": seconds, "clock": clock, "shares": ["1 x a chip"], "steps": 100} | fields


def branched_study(folder, gains, variants=tuple(SEED_NOISE), models=tuple(PARAMS), is_missing=lambda *place: False):
    """A study whose multiplier at each horizon is in `gains`."""
    study = InventedStudy(folder)
    for *place, horizon in itertools.product(variants, models, range(3), gains):
        loss = None if is_missing(*place, horizon) else planted_loss(*place, gains[horizon], horizon)
        study.add(*place, loss, horizon=horizon)
    return study.write(horizons=list(gains))


# The chosen values, and then each other trial as its one change and what that costs in loss.
TRIALS = {
    "prenorm": (
        {"lr": 0.01, DECAY: 0.1},
        [("lr", 0.005, 0.02), ("lr", 0.02, 0.03), (DECAY, 0.0, 0.01), (DECAY, 0.3, 0.012)],
    ),
    "block": (
        {"lr": 0.02, DECAY: 0.3, QUERIES: 0.1, BLOCK_SIZE: 4},
        [
            *[("lr", 0.005, 0.09), ("lr", 0.01, 0.05), ("lr", 0.04, math.inf)],
            *[(DECAY, 0.1, 0.003), (DECAY, 0.0, 0.02), (QUERIES, 0.01, 0.006), (QUERIES, 1.0, 0.04)],
            *[(BLOCK_SIZE, 2, 0.005), (BLOCK_SIZE, None, 0.001)],
        ],
    ),
}


def tuned_study(folder, gain=1.25, variants=tuple(TRIALS), own_settings=None):
    """A study that tried `TRIALS` at its two smallest sizes. Any further variant is tuned as `block` is."""
    study = InventedStudy(folder)
    for variant, model in itertools.product(variants, PARAMS):
        chosen, others = TRIALS.get(variant, TRIALS["block"])
        settings = {key: value for key, value in chosen.items() if key != "lr"}
        is_tuned = model in ("s", "m")
        choice = {"size": model, "variant": variant, "lr": chosen["lr"], "settings": settings}
        edges = [DECAY] if is_tuned and variant == "block" else []
        study.choices.append(ChosenRate(**choice, basis="tuned" if is_tuned else "fitted", edges=edges))
        for seed in range(3):
            loss = planted_loss(variant, model, seed, gain)
            study.add(variant, model, seed, loss, lr=chosen["lr"], settings=settings)
        if not is_tuned:
            continue
        best = planted_loss(variant, model, 1, gain)
        # An early trial of the search differs from the chosen values in two settings, and is no neighbour.
        points = [(chosen, 0.0), (chosen | {"lr": 0.005, DECAY: 0.0}, 0.1)]
        points += [(chosen | {key: value}, cost) for key, value, cost in others]
        for point, cost in points:
            values = {key: value for key, value in point.items() if key != "lr"}
            study.add(variant, model, 1000, best + cost, lr=point["lr"], settings=values, is_trial=True)
    tuning = {"protocol": "equal", "settings": {DECAY: [0.0, 0.1], QUERIES: [0.1, 1.0], BLOCK_SIZE: [2, 4]}}
    return study.write(tuning=tuning, variants={name: (own_settings or {}).get(name, {}) for name in variants})
