"""`attnres generate`."""

from collections.abc import Sequence

from attnres_jax import records
from attnres_jax.data.tokenizers import encode_prompt, tokenizer_of
from attnres_jax.inference.generation import Generator, Sampling, check_prompts
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import runtime
from sweeps.cli.output import print_json, warn


def generate(
    folder: str,
    texts: Sequence[str],
    limit: int,
    sampling: Sampling,
    batch: int,
    chunk: int,
    devices: int,
    as_json: bool,
) -> int:
    run = TrainedRun.open(records.locate(folder), devices)
    tokenizer, context = tokenizer_of(run.vocabulary), run.config.data.context
    prompts = [encode_prompt(tokenizer, text) for text in texts]
    check_prompts(prompts, context)
    runtime.configure()
    generator = Generator(run.program, run.weights, run.vocabulary.size, chunk)
    rooms = [min(limit, context + 1 - len(ids)) for ids in prompts]
    found: list[records.Record] = [{"prompt": text, "tokens": [], "stop": None} for text in texts]
    for first in range(0, len(prompts), batch):
        group = slice(first, first + batch)
        for tokens in generator.stream(prompts[group], max(rooms[group]), sampling, first):
            for one, token, room in zip(found[group], tokens, rooms[group], strict=True):
                if one["stop"] is None and token == run.vocabulary.separator:
                    one["stop"] = "separator"
                elif one["stop"] is None:
                    one["tokens"].append(token)
                    one["stop"] = {room: "context", limit: "max_new_tokens"}.get(len(one["tokens"]))
            if all(one["stop"] for one in found[group]):
                break
    for one in found:
        one["text"] = tokenizer.decode(one["tokens"])
    if cut := sum(one["stop"] == "context" for one in found):
        warn(f"{cut} of {len(found)} texts stopped at the end of the context, {context} tokens.")
    if as_json:
        print_json({"generations": found})
    else:
        print("\n---\n".join(one["prompt"] + one["text"] for one in found))
    return 0
