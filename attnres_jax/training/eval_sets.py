"""The further validation sets of `data.eval_corpora`, and the checks that no validation set is trained on."""

import collections
import dataclasses
import filecmp
import functools
import itertools
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import is_remote
from attnres_jax.base.settings import validate
from attnres_jax.config import STDLIB, DataConfig, RunConfig
from attnres_jax.data import packing
from attnres_jax.data.corpus import MAX_TEXT_BYTES, earlier_splits, open_corpus, open_validation_set, source_files
from attnres_jax.data.mixture import Corpus, parts_of
from attnres_jax.data.overlap import count_overlap
from attnres_jax.data.store import TokenStore
from attnres_jax.data.tokenizers import tokenizer_of
from attnres_jax.records.run import EvalScore
from attnres_jax.training.init_from import ancestors_windows, find_parent

# Unrelated corpora have some headings and boilerplate in common, and tiny files such as an empty `__init__.py`.
_MOST_SHARED = 0.1
_LEAST_FILE_BYTES = 64
# Every run of a study asks about the same training and validation splits.
_found_apart: set[tuple[str, str]] = set()


@dataclasses.dataclass(frozen=True)
class EvalSet:
    """One further validation set. It is cut into windows and thinned just as the run's own is."""

    store: TokenStore
    data: DataConfig

    @property
    def fingerprint(self) -> str:
        """A hash of the tokens that are scored, so that only scores on the same text are compared."""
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
        return packing.bits_per_byte(loss, self.store, self.data, tokenizer)


def open_eval_sets(data: DataConfig, store: Corpus, was_trained: bool = True) -> dict[str, EvalSet]:
    """Opens the further validation sets of a run whose corpus is `store`. An imported model was not trained on it.

    Raises:
        UserError: A set is missing, too short, in another tokenizer's tokens, or the run's training text.
    """
    eval_sets = {}
    for name, corpus in data.eval_corpora.items():
        try:
            eval_sets[name] = _open(corpus, data, store, was_trained)
        except UserError as error:
            cause = str(error).removeprefix("data.eval_corpora: ")
            error.args = (f"data.eval_corpora.{name}: {cause}",)  # Its class tells a plan whether it may go on.
            raise
    return eval_sets


def check_held_out(config: RunConfig, store: Corpus) -> None:
    """Refuses a run whose own validation split it, or a run that it continues, is known to train on."""
    corpus = config.data.corpus
    parts = parts_of(store, corpus)
    for part in parts:
        if part.store.digests["train"] == part.store.digests["validation"]:
            raise UserError(
                f"data.corpus: the two splits of {part.corpus} are identical. Prepare it with held-out text."
            )
    for scored, other in itertools.permutations(parts, 2):
        finding = f"data.mixture: the validation split of {scored.corpus} has text that {other.corpus} trains on"
        _refuse_overlap(other.store, scored.store, finding)
    parent = find_parent(config)
    if parent is None or corpus == STDLIB or parent.result.imported_from:
        return

    finding = f"train.init_from: {parent.folder} was trained on another split of {corpus}, and saw its validation text."
    for earlier in earlier_splits(corpus):
        trained = packing.fingerprints(earlier, config.data)["corpus"]
        if earlier.digests != store.digests and any(key.startswith(trained) for key in ancestors_windows(config)):
            raise UserError(f"{finding} To go on with that split, set data.corpus to a copy of {earlier.folder}.")
    theirs = validate(DataConfig, parent.result.config["data"])
    is_split_anew = packing.fingerprints(store, theirs)["eval_set"] != parent.result.fingerprints["eval_set"]
    if theirs.corpus == corpus and is_split_anew:
        raise UserError(f"{finding} Restore that corpus. If {corpus} now holds other text, give it another name.")


def _open(corpus: str, data: DataConfig, store: Corpus, was_trained: bool) -> EvalSet:
    opened = open_validation_set(corpus, store.vocabulary)
    if packing.window_count(opened, "validation", data.context) < 1:
        raise UserError(
            f"{corpus} is too small. It has {opened.lengths['validation']} tokens to validate on, and one window of "
            f"context {data.context} needs {data.context + 1}."
        )
    for part in parts_of(store, next(iter(data.weights))):
        if was_trained and opened.digests["validation"] != part.store.digests["validation"]:
            _refuse_training_text(corpus, part.corpus)
    return EvalSet(opened, data)


@functools.cache  # Every run of a study asks.
def _refuse_training_text(corpus: str, training_corpus: str) -> None:
    """Files are compared by content, which no pattern, link or copy hides. So are the documents of a small corpus."""
    finding = f"{corpus} holds text that the run trains on"
    shared = _first_copy(source_files(corpus, "validation"), source_files(training_corpus, "train"))
    if shared:
        raise UserError(f"{finding}: {shared}. Name held-out text.")

    trained = open_corpus(training_corpus)
    _refuse_overlap(trained, open_validation_set(corpus, trained.vocabulary), finding)


def _refuse_overlap(trained: TokenStore, scored: TokenStore, finding: str) -> None:
    separator = trained.vocabulary.separator
    if separator is None or is_remote(trained.folder) or trained.lengths["train"] > MAX_TEXT_BYTES:
        return
    key = (trained.digests["train"], scored.digests["validation"])
    if key in _found_apart:
        return
    overlap = count_overlap(trained, scored, separator)
    counts = f"{overlap.found:,} of {overlap.checked:,} documents"
    if overlap.found > _MOST_SHARED * overlap.checked:
        raise UserError(f"{finding}: {counts}. Name held-out text.")
    if overlap.found:
        warn(f"{finding}: {counts}.")
    _found_apart.add(key)


def _first_copy(files: list[Path], others: list[Path]) -> Path | None:
    """Returns the first of `files` that has the content of one of `others`. A store's sources may be gone."""
    by_size = collections.defaultdict(list)
    for other in filter(Path.is_file, others):
        by_size[other.stat().st_size].append(other)
    for file in filter(Path.is_file, files):
        size = file.stat().st_size
        if size >= _LEAST_FILE_BYTES and any(filecmp.cmp(file, other, shallow=False) for other in by_size[size]):
            return file
    return None
