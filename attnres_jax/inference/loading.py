"""`attnres_jax.load`, which opens a run's model in Python."""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from attnres_jax.data.tokenizers import encode_prompt, tokenizer_of
from attnres_jax.inference import completion
from attnres_jax.inference.completion import Generation
from attnres_jax.inference.generation import Generator, Sampling
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.nn.params import Weights, bind
from attnres_jax.records.finished import latest_step_if_unfinished
from attnres_jax.residuals.scheme import SourceWeights
from attnres_jax.residuals.stack import site_weights


def load(
    run_dir: str | os.PathLike[str], *, step: int | None = None, trust_plugins: bool = False, devices: int = 1
) -> "Model":
    """Opens the model of a run.

    Args:
        run_dir: The run's folder, on a disk or in an object store.
        step: The step of a checkpoint that the run keeps. By default it is the last, which for a run that has not
            finished is noted on stderr.
        trust_plugins: Whether to run the copies of its plugins that the folder holds. That is needed only for a
            plugin's scheme, once the plugin has changed or gone, or the run has moved.
        devices: How many devices to split the weights over.

    Raises:
        UserError: The folder holds no such checkpoint or a damaged one, or it needs `trust_plugins`.

    Examples:
        >>> import attnres_jax
        >>> model = attnres_jax.load("out/run")
        >>> tokens = model.encode("def ")
        >>> model.logits(tokens).shape  # The separator and four bytes, by the vocabulary size.
        (5, 257)
        >>> model.depth_weights(tokens).shape  # By token, site and source.
        (5, 3, 2)
        >>> model.generate("def ", max_new_tokens=4).prompt
        'def '
    """
    _check_count("devices", devices)
    folder = locate(str(run_dir))
    if step is None:
        step = latest_step_if_unfinished(folder)
        if step is not None:
            note(f"{folder} has not finished. These are its weights after step {step}.")
    return Model(TrainedRun.open(folder, devices, step=step, trust_plugins=trust_plugins))


class Model:
    """A trained model, as `load` returns it. It computes in float32, whatever it was trained with.

    Where a method takes `tokens`, they are ids with the shape `[batch, time]`, or `[time]` for one sequence. The result
    then has no axis of the batch either. Each new shape is compiled once.
    """

    def __init__(self, run: TrainedRun) -> None:
        self._run = run
        # Both are read now, before a running sweep can delete the checkpoint or the user can edit the plugin.
        self._decoder = run.program.model
        self._weights = run.weights
        self._generators: dict[int, Generator] = {}
        self._compiled_logits = jax.jit(self._logits)
        self._compiled_depth_weights = jax.jit(self._depth_weights)

    def __repr__(self) -> str:
        return f"<Model of {self._run.config.name}, after step {self.step}>"

    @property
    def step(self) -> int:
        """The number of updates that the weights have had."""
        return self._run.step

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The parameters by path, under the names that `attnres export` writes."""
        return jax.device_get(self._weights)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, after the separator that every document follows in training."""
        return encode_prompt(tokenizer_of(self._run.vocabulary), text)

    def logits(self, tokens: ArrayLike) -> Float[np.ndarray, "*batch time vocab"]:
        """Returns, at each position, the logits of the token that comes next."""
        return self._apply(self._compiled_logits, tokens)

    def depth_weights(self, tokens: ArrayLike) -> Float[np.ndarray, "... sites sources"]:
        """Returns the weight that each site gives each source, for each token.

        Returns:
            An array `[batch, time, sites, sources]`, or `[batch, time, heads, sites, sources]` if the scheme has
            several heads. The last site is the read-out. Source 0 is the embedding, and source n the n-th block or
            output. A source that a site does not read has the weight 0.

        Raises:
            UserError: The scheme reports no depth weights.
        """
        return self._apply(self._compiled_depth_weights, tokens)

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int = 0,
        batch: int = 16,
        chunk: int = 512,
    ) -> Generation | list[Generation]:
        """Continues a text until a separator, `max_new_tokens` or the end of the context.

        Args:
            prompt: The text to continue, or a list of them.
            max_new_tokens: The most tokens to generate after each prompt.
            temperature: The logits are divided by this. At 0 the likeliest token is taken.
            top_k: If it is given, only this many of the likeliest tokens can be drawn.
            seed: Together with a prompt's place in the list, it decides that prompt's sample.
            batch: How many prompts are continued at a time.
            chunk: How many tokens of a prompt the model takes at a time.

        Returns:
            A record with the `prompt`, the new `text`, its `tokens`, and the reason to `stop`. For a list of prompts it
            is a list of such records.
        """
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        if not all(isinstance(text, str) for text in prompts):
            raise UserError("generate takes a text or a list of texts, and not token ids.")
        for name, count in (("max_new_tokens", max_new_tokens), ("batch", batch), ("chunk", chunk)):
            _check_count(name, count)
        if top_k is not None:
            _check_count("top_k", top_k)
        sampling = Sampling(temperature, top_k, seed)
        found = completion.generate(
            self._run,
            prompts,
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            batch=batch,
            chunk=chunk,
            generators=self._generators,
        )
        return found.generations[0] if isinstance(prompt, str) else found.generations

    def _logits(self, weights: Weights, tokens: Int[Array, "batch time"]) -> Array:
        return bind(self._decoder, weights)(tokens)

    def _depth_weights(self, weights: Weights, tokens: Int[Array, "batch time"]) -> Array:
        model = bind(self._decoder, weights)
        by_site = site_weights(model.residual, model.branch_for(tokens), model.embed(tokens))
        if by_site is None:
            raise UserError(
                f"The scheme '{self._run.config.scheme}' reports no depth weights. `attnres inspect` shows how any "
                "scheme mixes its sources, and a scheme of your own can override report_weights."
            )
        return _as_table(by_site)

    def _apply(self, function: jax.stages.Wrapped, tokens: ArrayLike) -> np.ndarray:
        ids = self._checked(tokens)
        with jax.set_mesh(self._run.program.mesh):
            found = np.asarray(function(self._weights, np.atleast_2d(ids)))
        return found[0] if ids.ndim == 1 else found

    def _checked(self, tokens: ArrayLike) -> Int[np.ndarray, "*batch time"]:
        """JAX would clip an id that is out of range without a word."""
        if isinstance(tokens, str):
            raise UserError("tokens must be ids. model.encode(text) makes them from a text.")
        try:
            ids = np.asarray(tokens)
        except ValueError:
            raise UserError("The sequences of tokens must all have one length.") from None
        if ids.ndim not in (1, 2) or ids.size == 0 or not np.issubdtype(ids.dtype, np.integer):
            raise UserError(
                f"tokens must be integers with the shape [batch, time] or [time], got {ids.dtype}{ids.shape}."
            )
        context = self._run.config.data.context
        if ids.shape[-1] > context:
            raise UserError(f"A sequence has {ids.shape[-1]} tokens, but the run's context is {context}.")
        vocab_size, _ = self._decoder.embedding.shape
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise UserError(f"Token ids must lie between 0 and {vocab_size - 1}, got {ids.min()} to {ids.max()}.")
        return ids.astype(np.int32)


def _as_table(by_site: list[SourceWeights]) -> Float[Array, "... sites sources"]:
    source_count = 1 + max(max(site.positions) for site in by_site)
    rows = []
    for weights, positions in by_site:
        row = jnp.zeros((source_count, *weights.shape[1:]), weights.dtype)
        row = row.at[np.asarray(positions)].add(weights)
        rows.append(jnp.moveaxis(row, 0, -1))
    return jnp.stack(rows, axis=-2)


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise UserError(f"{name} must be a whole number of 1 or more, got {value!r}.")
