"""Continuing prompts with a finished run, from text to text."""

from collections.abc import Sequence

from attnres_jax.base.messages import warn
from attnres_jax.data.tokenizers import encode_prompt, tokenizer_of
from attnres_jax.inference.generation import (
    GREEDY,
    Continuation,
    Generator,
    Sampling,
    StopReason,
    StopRule,
    check_prompts,
    extend_until_stopped,
)
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.records.files import Record


class Generation(Record):
    """What a model wrote after one prompt."""

    prompt: str

    tokens: list[int]
    """The new tokens, without a separator."""

    stop: StopReason
    """Why the text ended."""

    text: str
    """The new tokens as text."""


class Generations(Record):
    """What `attnres generate --json` prints."""

    generations: list[Generation]
    """One for each prompt, in the order of the prompts."""


def generate(
    run: TrainedRun,
    prompts: Sequence[str],
    *,
    max_new_tokens: int = 128,
    sampling: Sampling = GREEDY,
    batch: int = 16,
    chunk: int = 512,
    generators: dict[int, Generator] | None = None,
) -> Generations:
    """Continues each prompt until a separator, `max_new_tokens` or the end of the context, of which it warns.

    Args:
        run: The finished run whose model writes.
        prompts: The texts to continue. Each must fit the run's context together with one separator.
        max_new_tokens: The most tokens to generate after each prompt.
        sampling: How each token is chosen. A sample depends on the seed and on its prompt's place in the list.
        batch: How many prompts are continued at a time.
        chunk: How many tokens of a prompt the model takes at a time.
        generators: The run's generators by `chunk`, to which this adds. A caller that keeps them compiles only once.

    Returns:
        Each prompt with its continuation, and the reason why that ended.
    """
    tokenizer = tokenizer_of(run.vocabulary)
    context = run.config.data.context
    encoded = [encode_prompt(tokenizer, prompt) for prompt in prompts]
    check_prompts(encoded, context)

    rule = StopRule(max_new_tokens, context)
    continuations = [Continuation(tokens, rule, tokenizer) for tokens in encoded]
    generators = {} if generators is None else generators
    if chunk not in generators:
        generators[chunk] = Generator(run.program, run.weights, run.vocabulary.size, chunk)
    generator = generators[chunk]
    for first in range(0, len(prompts), batch):
        group = continuations[first : first + batch]
        steps = max(continuation.most_tokens for continuation in group)
        stream = generator.stream([continuation.prompt for continuation in group], steps, sampling, first)
        extend_until_stopped(group, stream)

    generations = []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        stop = continuation.stop
        assert stop is not None
        generations.append(Generation(prompt=prompt, tokens=continuation.tokens, stop=stop, text=continuation.text))
    cut_short = sum(generation.stop == StopReason.CONTEXT for generation in generations)
    if cut_short:
        warn(f"{cut_short} of {len(generations)} texts stopped at the end of the context, {context} tokens.")
    return Generations(generations=generations)
