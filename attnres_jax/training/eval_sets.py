"""The setting `data.eval_corpora`: further validation sets, on which a run is scored beside its own."""

import dataclasses
import math

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import locate
from attnres_jax.config import STDLIB, DataConfig
from attnres_jax.data import packing
from attnres_jax.data.corpus import open_validation_set
from attnres_jax.data.store import TokenStore, has_manifest
from attnres_jax.data.tokenizers import tokenizer_of
from attnres_jax.records.run import EvalScore


@dataclasses.dataclass(frozen=True)
class EvalSet:
    """One further validation set. It is cut into windows and thinned just as the run's own is."""

    store: TokenStore
    data: DataConfig

    @property
    def fingerprint(self) -> str:
        """A hash of the tokens that are scored, which stands for the set's path in the run's identity."""
        return packing.fingerprints(self.store, self.data)["eval_set"]

    def score(self, loss: float) -> EvalScore:
        """Returns the record of a loss on this set, which is in nats per token."""
        return EvalScore(loss=loss, bits_per_byte=self._bits_per_byte(loss), fingerprint=self.fingerprint)

    def _bits_per_byte(self, loss: float) -> float | None:
        vocabulary = self.store.vocabulary
        if vocabulary.separator is None:
            return None
        try:
            tokenizer = tokenizer_of(vocabulary)
        except UserError as error:
            warn(f"No bits per byte: {error}")  # That must not cost a finished run its result.
            return None
        text_bytes = packing.evaluation_bytes(self.store, self.data, tokenizer)
        tokens = len(packing.evaluation_windows(self.store, self.data)) * self.data.context
        return loss * tokens / text_bytes / math.log(2) if text_bytes else None


def open_eval_sets(data: DataConfig, store: TokenStore) -> dict[str, EvalSet]:
    """Opens the further validation sets of a run that trains on `store`.

    Raises:
        UserError: A set is missing, too short, in another tokenizer's tokens, or the run's training text.
    """
    eval_sets = {}
    for name, corpus in data.eval_corpora.items():
        try:
            eval_sets[name] = _open(corpus, data, store)
        except UserError as error:
            cause = str(error).removeprefix("data.eval_corpora: ")
            error.args = (f"data.eval_corpora.{name}: {cause}",)  # Its class tells a plan whether it may go on.
            raise
    return eval_sets


def identity_entries(data: DataConfig, store: TokenStore) -> dict[str, str]:
    """Returns what `data.eval_corpora` stands for in a run's identity, by dotted key."""
    eval_sets = open_eval_sets(data, store)
    return {f"data.eval_corpora.{name}": eval_set.fingerprint for name, eval_set in eval_sets.items()}


def _open(corpus: str, data: DataConfig, store: TokenStore) -> EvalSet:
    if _is_training_text(corpus, data.corpus):
        raise UserError(f"{corpus} is the text that the run trains on. Name held-out text.")
    opened = open_validation_set(corpus, store.vocabulary)
    if packing.window_count(opened, "validation", data.context) < 1:
        raise UserError(
            f"{corpus} is too small. It has {opened.lengths['validation']} tokens to validate on, and one window of "
            f"context {data.context} needs {data.context + 1}."
        )
    return EvalSet(opened, data)


def _is_training_text(corpus: str, training_corpus: str) -> bool:
    """A store gives only its validation split, but text is scored whole."""
    if STDLIB in (corpus, training_corpus):
        return False
    scored = locate(corpus).resolve()
    trained = locate(training_corpus).resolve()
    if has_manifest(scored) or has_manifest(trained):
        return False
    return scored == trained
