"""From a run's settings to all that is known about it before training."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.data import packing
from attnres_jax.data.corpus import MissingCorpusError, open_corpus
from attnres_jax.data.store import TokenStore
from attnres_jax.model.accounting import Account, account
from attnres_jax.residuals import registry
from attnres_jax.training.init_from import check_parent
from attnres_jax.training.monitoring import check_installed
from sweeps.planning import identity
from sweeps.planning.layering import Document, Tree, merge, parse_overrides, run_layer


@dataclasses.dataclass(frozen=True)
class Run:
    config: RunConfig
    account: Account
    store: TokenStore | None  # None only when planning without the corpus.

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def fingerprints(self) -> dict[str, str]:
        return packing.fingerprints(self.store, self.config.data) if self.store else {}

    @property
    def defining_settings(self) -> Tree:
        return identity.defining_settings(self.config, self.account.steps, self.fingerprints)

    @property
    def identity(self) -> str:
        return identity.identity(self.defining_settings)

    @property
    def folder_name(self) -> str:
        readable = re.sub(r"[^\w.+-]+", "_", f"{self.config.size_name}-{self.config.variant}", flags=re.ASCII)
        return f"{readable.lstrip('.-')[:80]}-seed{self.config.seed}-{self.identity}"

    @property
    def epochs(self) -> float | None:
        if self.store is None:
            return None
        windows = packing.window_count(self.store, "train", self.config.data.context)
        return self.account.steps * self.config.train.batch / windows

    def describe(self) -> records.Record:
        """The fields that plans, manifests and results share."""
        config, account = self.config, self.account
        return {
            "variant": config.variant,
            "size": config.size_name,
            "seed": config.seed,
            "params": account.params,
            "tokens": account.tokens,
            "flops": account.flops,
            "lr": config.optimizer.lr,
            "steps": account.steps,
            "epochs": self.epochs,
            "schedule": config.optimizer.schedule,
            "warmup": config.optimizer.warmup,
            "fingerprints": self.fingerprints,
            "shape": {
                **config.model.model_dump(include={"blocks", "width", "heads"}),
                "sublayers_per_block": account.sublayers_per_block,
            },
            "total_params": account.total_params,
            "params_by_part": account.params_by_part,
            "flops_by_part": {part: count * account.tokens for part, count in account.flops_per_token.items()},
        }


def plan_run(config: RunConfig, need_corpus: bool = True) -> Run:
    vocab_size = config.model.vocab_size
    try:
        store = open_corpus(config.data.corpus)
    except MissingCorpusError as error:
        if need_corpus:
            raise
        if vocab_size is None:
            raise UserError(f"{error} To plan without it, set model.vocab_size.") from None
        return Run(config, account(config, vocab_size), None)
    packing.check_length(store, config.data)
    if vocab_size is not None and vocab_size < store.vocabulary.size:
        raise UserError(f"model.vocab_size ({vocab_size}) is below the corpus's ({store.vocabulary.size}).")
    if need_corpus:
        check_installed(config)
        check_parent(config, packing.fingerprints(store, config.data)["tokenizer"])
    return Run(config, account(config, vocab_size or store.vocabulary.size), store)


def load_run(document: Document, assignments: Sequence[str], need_corpus: bool = True) -> Run:
    if document.is_study:
        raise UserError(f"{document.source} is a study. Use `attnres sweep`.")
    overrides = run_layer(parse_overrides(assignments), Path.cwd())
    try:
        values = run_layer(document.values, document.folder)
        if "variant" in overrides:
            values = _for_variant(values, overrides["variant"])
        return plan_run(validate(RunConfig, merge(values, overrides)), need_corpus)
    except UserError as error:
        raise UserError(f"{document.source}: {error}") from None


def _for_variant(values: Tree, variant: object) -> Tree:
    """`--set variant=` picks another scheme, which keeps those of the file's `residual` settings it has."""
    scheme = registry.BUILT_IN.get(str(variant))
    if scheme is None or not isinstance(values.get("residual"), dict):
        return values
    known = scheme.settings_class.model_fields
    return {**values, "residual": {key: value for key, value in values["residual"].items() if key in known}}


def repetition_warning(runs: Sequence[Run]) -> str | None:
    repeating = [epochs for run in runs if (epochs := run.epochs) is not None and epochs > 1]
    if not repeating:
        return None
    return (
        f"{len(repeating)} of {len(runs)} runs repeat their training data, for up to {max(repeating):.3g} "
        "epochs. Repeated data bends the scaling curve; use a larger corpus or fewer tokens."
    )
