"""The command `attnres generate`."""

from typing import Annotated

import typer

from attnres_jax.base.paths import locate
from sweeps.cli.options import Json, Step, TrustPlugins
from sweeps.cli.output import print_json


def generate(
    run: Annotated[str, typer.Argument(metavar="RUN_DIR", help="The folder of a finished run, or any with --step.")],
    prompt: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="By default empty. Repeatable.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among this many tokens.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    batch: Annotated[int, typer.Option(min=1, help="Prompts at a time.")] = 16,
    chunk: Annotated[int, typer.Option(min=1, help="Tokens of a prompt at a time.")] = 512,
    devices: Annotated[int, typer.Option(min=1, help="Split the weights and a prompt's history this often.")] = 1,
    step: Step = None,
    trust_plugins: TrustPlugins = False,
    as_json: Json = False,
) -> None:
    """Continue prompts with a finished run."""
    from attnres_jax.inference.completion import Generations
    from attnres_jax.inference.generation import Sampling
    from attnres_jax.inference.loading import Model
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.parallel import runtime

    Sampling(temperature, top_k, seed)  # It refuses a bad combination before the weights are loaded.
    trained = TrainedRun.open(locate(run), devices, step=step, trust_plugins=trust_plugins)
    runtime.configure()
    generations = Model(trained).generate(
        prompt or [""],
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        batch=batch,
        chunk=chunk,
    )
    assert isinstance(generations, list)
    if as_json:
        print_json(Generations(generations=generations).to_json())
    else:
        print("\n---\n".join(generation.prompt + generation.text for generation in generations))
