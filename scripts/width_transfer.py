"""Measures what `optimizer.base_width` does, for the tables in docs/guides/tuning.md.

python scripts/width_transfer.py coordinates    how the first steps move a model's activations, by width
python scripts/width_transfer.py rates          the best learning rate of a short run, by width
"""

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from attnres_jax.base.settings import validate
from attnres_jax.config import STDLIB, RunConfig
from attnres_jax.data import batches
from attnres_jax.data.corpus import open_corpus
from attnres_jax.nn.params import Weights, bind
from attnres_jax.nn.stats import Stats
from attnres_jax.parallel import runtime
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.residuals.stack import Site
from attnres_jax.training.optimizer import learning_rate
from attnres_jax.training.program import Program
from attnres_jax.training.validation import Validator
from sweeps.planning.layering import merge, nest

OPTIMIZERS = ("adamw", "muon")
HEAD_SIZE = 16
CONTEXT = 32
# The scores of one seed's few queries scatter by a factor of 1.5, which would hide a slow growth.
COORDINATE_SEEDS = 4
# The search for the best rate starts here, and moves in factors of 2.
FIRST_RATE = 0.016


def make_program(width: int, optimizer: str, base_width: int | None, *settings: dict[str, Any]) -> Program:
    """Returns Block AttnRes with two transformer blocks, on one device. `settings` may change any of that."""
    values = {
        "variant": "block",
        "model": {"blocks": 2, "width": width, "heads": width // HEAD_SIZE},
        "data": {"context": CONTEXT, "eval_tokens": 16_384},
        "optimizer": {"name": optimizer, "base_width": base_width},
    }
    config = validate(RunConfig, merge(values, *map(nest, settings)))
    return Program(config, open_corpus(STDLIB).vocabulary.size, make_mesh({}, jax.devices()[:1]))


def train(program: Program, step: Callable[..., Any], rates: Sequence[float]) -> Weights:
    """Takes one step on the built-in corpus for each of `rates`, and returns the weights."""
    store = open_corpus(STDLIB)
    windows = batches.training_windows(store, CONTEXT, program.config.train.batch, program.config.seed)
    state = program.initial_state(program.initial_weights())
    for index, rate in enumerate(rates):
        batch = batches.load(store, "train", windows[index], CONTEXT, program.batch_sharding)
        state, _ = jax.block_until_ready(step(state, batch, program.rates(rate)))
    return state.weights


def coordinates(width: int, optimizer: str, base_width: int | None, *settings: dict[str, Any]) -> dict[str, float]:
    """Returns root mean squares after four steps at a rate of 0.01, each at the sublayer where it is largest.

    They are means over seeds.
    """
    fixed = {"train": {"batch": 8, "steps": 4}, "model.depth_backend": "direct"}
    seeds = range(COORDINATE_SEEDS)
    programs = [make_program(width, optimizer, base_width, fixed, {"seed": seed}, *settings) for seed in seeds]
    step = programs[0].compile(programs[0].lower_train_step())
    tokens = open_corpus(STDLIB).read("validation", np.arange(8) * 1000, CONTEXT)

    def observe(index: int, site: Site) -> Stats:
        # A softmax keeps the scores up to a constant, which has no effect anyway.
        scores = jax.numpy.log(site.memo)
        return {"output": site.output, "scores": scores - scores.mean(axis=0)}

    @jax.jit
    def look(weights: Weights) -> list[Stats]:
        _, stats = bind(programs[0].model, weights).hidden(tokens, observe=observe)
        return stats

    def of_seed(program: Program) -> dict[str, float]:
        before = jax.device_get(look(program.initial_weights()))
        after = jax.device_get(look(train(program, step, [0.01] * 4)))
        changes = [new["output"] - old["output"] for old, new in zip(before, after, strict=True)]
        return {
            "outputs": max(_rms(site["output"]) for site in after),
            "their change": max(_rms(change) for change in changes),
            "depth scores": max(_rms(site["scores"]) for site in after),
        }

    by_seed = [of_seed(program) for program in programs]
    return {name: float(np.mean([found[name] for found in by_seed])) for name in by_seed[0]}


def losses_by_rate(width: int, optimizer: str, base_width: int | None, steps: int, seeds: int) -> dict[float, float]:
    """Returns the mean validation loss at each rate that it takes to find the best one and both its neighbours."""

    def loss_at(rate: float, seed: int) -> float:
        settings = {"seed": seed, "train": {"batch": 16, "steps": steps}, "optimizer.lr": rate}
        program = make_program(width, optimizer, base_width, settings)
        rates = [learning_rate(program.config.optimizer, step, steps) for step in range(1, steps + 1)]
        weights = train(program, program.compiled_steps().train, rates)
        loss = Validator(program, open_corpus(STDLIB)).losses(weights)[0]
        return loss if math.isfinite(loss) else math.inf

    losses: dict[float, float] = {}
    untried = [FIRST_RATE]
    while untried:
        for rate in untried:
            losses[rate] = float(np.mean([loss_at(rate, seed) for seed in range(seeds)]))
        best = min(losses, key=losses.__getitem__)
        untried = [rate for rate in (best / 2, best * 2) if rate not in losses]
    return dict(sorted(losses.items()))


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array))))


def main() -> None:
    """Prints a line for each optimizer, with and without the scaling, at each width. The first width is the base."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["coordinates", "rates"])
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64, 128, 256, 512])
    parser.add_argument("--optimizers", choices=OPTIMIZERS, nargs="+", default=OPTIMIZERS)
    parser.add_argument("--steps", type=int, default=300, help="the length of a run, for `rates`")
    parser.add_argument("--seeds", type=int, default=1, help="the runs at each rate, for `rates`")
    options = parser.parse_args()
    runtime.configure()

    base = options.widths[0]
    for optimizer, base_width, width in itertools.product(options.optimizers, (base, None), options.widths):
        if base_width is None and width == base:
            continue  # There the scaling changes nothing.
        found: dict[Any, float]
        if options.what == "coordinates":
            found = coordinates(width, optimizer, base_width)
        else:
            found = losses_by_rate(width, optimizer, base_width, options.steps, options.seeds)
        figures = ", ".join(f"{key}: {value:.4f}" for key, value in found.items())
        print(f"{optimizer}, base_width {base_width}, width {width}.  {figures}", flush=True)


if __name__ == "__main__":
    main()
