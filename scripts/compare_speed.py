"""Times the loss and gradient of this checkout against those of another, in interleaved rounds.

    git worktree add ../release c71ec5a
    taskset -c 0 python scripts/compare_speed.py ../release --width 32 --heads 2 --batch 16 --context 64

Each checkout has a process of its own, which takes one step whenever it is asked to.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

OURS = ("prenorm", "block", "full")
VOCAB_SIZE = 257


def serve(settings: dict[str, Any]) -> None:
    """Takes a step of the variant that each line of stdin names, and answers with an empty line."""
    import jax
    import numpy as np

    from attnres_jax.config import RunConfig
    from attnres_jax.parallel import runtime
    from attnres_jax.parallel.mesh import make_mesh, mesh_shape
    from attnres_jax.training.program import Program

    runtime.configure()
    shape = (settings["train"]["batch"], settings["data"]["context"] + 1)
    batch = jax.numpy.asarray(np.random.default_rng(0).integers(VOCAB_SIZE, size=shape, dtype=np.int32))

    @functools.cache
    def step_of(variant: str) -> Any:
        config = RunConfig.model_validate(settings | {"variant": variant})
        program = Program(config, VOCAB_SIZE, make_mesh(mesh_shape(config, 1), jax.devices()[:1]))
        step = jax.jit(lambda weights, batch: program.loss_and_gradient(weights, batch)[:2])
        return functools.partial(step, program.initial_weights(), batch)

    for line in sys.stdin:
        jax.block_until_ready(step_of(line.strip())())
        print(flush=True)


def start_server(checkout: Path, settings: dict[str, Any]) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, "--serve", json.dumps(settings)]
    environment = {**os.environ, "PYTHONPATH": str(checkout.absolute())}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(server: subprocess.Popen[str], variant: str) -> None:
    """Has a server take one step, and waits for it."""
    assert server.stdin is not None and server.stdout is not None
    print(variant, file=server.stdin, flush=True)
    if not server.stdout.readline():
        sys.exit("error: a checkout could not take its step.")


def main() -> None:
    """Prints each variant's time as a ratio to this checkout's PreNorm, with its quartiles."""
    from experiments.bench.interleaving import compare, interleave

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the other checkout")
    for name, default in {"blocks": 16, "width": 512, "heads": 8, "batch": 4, "context": 256, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--model", type=json.loads, default={}, help="further settings of the model, as JSON")
    options = parser.parse_args()
    settings = {
        "model": {"blocks": options.blocks, "width": options.width, "heads": options.heads, **options.model},
        "data": {"context": options.context},
        "train": {"batch": options.batch, "steps": 1},
    }
    with start_server(Path(__file__).parents[1], settings) as ours, start_server(options.other, settings) as other:
        calls = {variant: functools.partial(ask, ours, variant) for variant in OURS}
        calls |= {f"the other's {variant}": functools.partial(ask, other, variant) for variant in OURS}
        times = compare(interleave(calls, options.rounds))
    for name, ratio in times.step_ratio.items():
        low, high = times.step_ratio_quartiles[name]
        print(f"{name}: {ratio:.3f} ({low:.3f} to {high:.3f}), {1000 * times.step_seconds[name]:.0f} ms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(json.loads(sys.argv[2]))
    else:
        main()
