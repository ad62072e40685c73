"""From a run's settings to all that is known about it before training."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from attnres_jax.base.errors import AbsentError, UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import is_remote
from attnres_jax.base.settings import validate
from attnres_jax.config import STDLIB, RunConfig
from attnres_jax.data import batches, packing
from attnres_jax.data.corpus import open_data
from attnres_jax.data.mixture import Corpus
from attnres_jax.model.accounting import Account, account
from attnres_jax.records.code import CodeRecord
from attnres_jax.records.run import ModelShape, Result, RunFacts, RunRecord
from attnres_jax.residuals import registry
from attnres_jax.training import eval_sets
from attnres_jax.training.init_from import check_parent, with_parents_defaults
from attnres_jax.training.monitoring import check_installed
from sweeps.planning import identity
from sweeps.planning.layering import Document, Tree, merge, nest, parse_overrides, run_layer
from sweeps.planning.study_limits import MAX_BLOCKS, MAX_FLOPS, check_limit

# The most characters of a folder's name that the size and the variant may take.
_LONGEST_LABEL = 80
# A plan assumes GPT-2's vocabulary for a corpus in a bucket, unless the run states one.
ASSUMED_VOCAB_SIZE = 50_257


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that has been planned: its settings are valid, its corpus is open and its cost is counted."""

    config: RunConfig
    """Its settings."""

    account: Account
    """Its parameters, length and FLOPs."""

    store: Corpus | None
    """Its corpus. It is None only in a plan that was made without the corpus."""

    plugin_entries: Tree = dataclasses.field(default_factory=dict)
    """What its plugins add to its identity. It is taken when the run is planned, as a file may be edited later."""

    revision: int = 0
    """Which edit of the code it is trained with, among those that its folder has seen. See running/revisions.py."""

    code: CodeRecord | None = None
    """The record of that code, once a command that trains has looked at it."""

    former_entries: Tree = dataclasses.field(default_factory=dict)
    """What its folder's identity counts, and no new one does. See `identity.former_entries`."""

    horizon: float | None = None
    """The one of its study's `horizons` that it trains to."""

    tuned: Tree = dataclasses.field(default_factory=dict)
    """Its values of the study's `tuning.settings`, by dotted key."""

    is_draft: bool = False
    """Whether it is only planned, so that its parent and its further validation sets need not exist yet."""

    @property
    def name(self) -> str:
        """How messages refer to the run."""
        return self.config.name

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """The hashes of the data that it trains and is evaluated on. Without the corpus there are none."""
        if self.store is None:
            return {}
        return packing.fingerprints(self.store, self.config.data)

    @property
    def defining_settings(self) -> Tree:
        """Everything that decides its result, by dotted key."""
        return self._settings | self._order_entries | self._code_entries

    @property
    def _code_entries(self) -> Tree:
        return self.plugin_entries | ({identity.REVISION: self.revision} if self.revision else {})

    @functools.cached_property
    def _settings(self) -> Tree:
        """The defining settings, less the code and the version of the order."""
        settings = identity.defining_settings(self.config, self.account.steps, self.fingerprints) | self.former_entries
        try:
            settings |= identity.parent_entries(self.config, self.fingerprints)
        except UserError:
            if not self.is_draft:
                raise
        return settings

    @functools.cached_property
    def _order_entries(self) -> Tree:
        if self.store is None:
            return {}
        return batches.identity_entries(self.store, self.config.data.context, self._last_window)

    @property
    def _last_window(self) -> int:
        """How far along the order of windows it ends. A run with a parent goes on where that one stopped."""
        return self._settings.get(identity.SKIPPED_WINDOWS, 0) + self.account.steps * self.config.train.batch

    @functools.cached_property
    def trunk(self) -> str | None:
        """A hash that it shares with the runs that differ in their length alone, if it shares their first steps."""
        if not self.config.checkpoint.share_trunk:
            return None
        # The order's entries only say how far a run gets. The order itself is the same at every length.
        settings = self._settings | self._code_entries
        del settings["train.steps"]
        return identity.identity(settings)

    @functools.cached_property
    def identity(self) -> str:
        """The hash of its defining settings, by which a sweep finds it again."""
        return identity.identity(self.defining_settings)

    @property
    def folder_name(self) -> str:
        """The name for a new folder of this run. The labels in front are for people; only the identity counts."""
        label = f"{self.config.size_name}-{self.config.variant}"
        safe_label = re.sub(r"[^\w.+-]+", "_", label, flags=re.ASCII).lstrip(".-")
        return f"{safe_label[:_LONGEST_LABEL]}-seed{self.config.seed}-{self.identity}"

    @property
    def epochs(self) -> float | None:
        """Its passes over the training split, with those of its parents, or None without the corpus."""
        if self.store is None:
            return None
        return packing.epochs(self.store, self.config.data.context, self._last_window)

    def describe(self) -> RunFacts:
        """Returns the facts with which plans, manifests and the run's own records begin."""
        config = self.config
        account = self.account
        shape = ModelShape(
            blocks=config.model.blocks,
            width=config.model.width,
            heads=config.model.heads,
            sublayers_per_block=account.sublayers_per_block,
        )
        optional: Tree = {"trunk": self.trunk, "horizon": self.horizon, "warmup_steps": config.optimizer.warmup_steps}
        if self.store is not None:
            held_out = self.store.lengths["validation"]
            optional |= {"held_out_tokens": held_out, "held_out_share": held_out / sum(self.store.lengths.values())}
        return RunFacts(
            variant=config.variant,
            size=config.size_name,
            seed=config.seed,
            params=account.params,
            tokens=account.tokens,
            flops=account.flops,
            lr=config.optimizer.lr,
            steps=account.steps,
            epochs=self.epochs,
            schedule=config.optimizer.schedule,
            warmup=config.optimizer.share_of_warmup(account.steps),
            fingerprints=self.fingerprints,
            shape=shape,
            total_params=account.total_params,
            params_by_part=account.params_by_part,
            flops_by_part={part: count * account.tokens for part, count in account.flops_per_token.items()},
            mixing_count=account.mixing_count,
            **{field: value for field, value in optional.items() if value is not None},
        )


def former_identities(run_folders: Iterable[Path]) -> Callable[[Run], Run]:
    """Returns what gives a run the identity under which these folders hold it, if that counts former entries."""
    records = {folder: record for folder in run_folders if (record := RunRecord.read_if_intact(folder))}
    entries = {folder: identity.former_entries(record.defining_settings) for folder, record in records.items()}
    if not any(entries.values()):
        return lambda run: run

    by_identity: dict[str, Tree] = {}
    # Where a run was trained again for each change of its sets, the last that ended is taken.
    for folder in sorted(records, key=_time_of_ending):
        others = {key: value for key, value in records[folder].defining_settings.items() if key not in entries[folder]}
        by_identity[identity.identity(others)] = entries[folder]
    return lambda run: dataclasses.replace(run, former_entries=by_identity.get(run.identity, {}))


def _time_of_ending(folder: Path) -> str:
    result = Result.read_if_intact(folder)
    return result.ended if result and result.is_done else ""


def identity_in(folder_name: str) -> str:
    """Returns the identity of the run that a folder is named after."""
    return folder_name.rpartition("-")[2]


def plan_run(config: RunConfig, need_corpus: bool = True) -> Run:
    """Opens a run's corpus, counts its cost, and refuses what would only fail once training has begun.

    Args:
        config: The run's settings.
        need_corpus: Whether the run is to be trained here. If not, its corpus, its trackers and its parent need not
            exist yet.
    """
    try:
        config = with_parents_defaults(config)
    except UserError:
        if need_corpus:
            raise
    registry.check_plugins(config.own_parts, config.plugins)
    plugin_entries = identity.plugin_entries(config)
    vocab_size = config.model.vocab_size
    try:
        store = open_data(config.data)
    except AbsentError as error:
        if need_corpus:
            raise
        if vocab_size is None and any(map(is_remote, config.data.weights)):
            vocab_size = ASSUMED_VOCAB_SIZE
        if vocab_size is None:
            raise UserError(f"{error} To plan without it, set model.vocab_size.") from None
        return Run(config, _count(config, vocab_size), store=None, plugin_entries=plugin_entries, is_draft=True)

    packing.check_length(store, config.data)
    if config.data.mask_documents and store.vocabulary.separator is None:
        raise UserError("data.mask_documents needs to know the separator. Give `attnres prepare` the --tokenizer.")
    if vocab_size is None:
        vocab_size = store.vocabulary.size
    elif vocab_size < store.vocabulary.size:
        raise UserError(f"model.vocab_size ({vocab_size}) is below the corpus's ({store.vocabulary.size}).")
    if need_corpus:
        check_installed(config)
        check_parent(config, packing.fingerprints(store, config.data)["tokenizer"])
        eval_sets.check_held_out(config, store)
    try:
        eval_sets.open_eval_sets(config.data, store)
    except AbsentError:
        if need_corpus:
            raise
    return Run(config, _count(config, vocab_size), store, plugin_entries, is_draft=not need_corpus)


def _count(config: RunConfig, vocab_size: int) -> Account:
    # Counting builds the model block by block.
    check_limit(config.model.blocks, MAX_BLOCKS, "model.blocks", "Is that the number that you meant?")
    registry.activate(config.active_plugins)
    try:
        counted = account(config, vocab_size)
        is_countable = counted.flops <= MAX_FLOPS
    except OverflowError:
        is_countable = False
    if not is_countable:
        raise UserError(f"the run takes more than the limit of {MAX_FLOPS:g} FLOPs. Check its sizes and its length.")
    config.optimizer.check_length(counted.steps)
    return counted


def vary(run: Run, settings: Tree) -> Run:
    """Returns a run on the same data with other settings, which are given by dotted key and checked like any."""
    config = validate(RunConfig, merge(run.config.model_dump(exclude_unset=True), nest(settings)))
    # Counting is the slow part of planning, and the optimizer has no say in it.
    if all(key.startswith("optimizer.") for key in settings):
        config.optimizer.check_length(run.account.steps)
        return dataclasses.replace(run, config=config)
    counted = plan_run(config, need_corpus=not run.is_draft).account
    return dataclasses.replace(run, config=config, account=counted)


def load_run(document: Document, assignments: Sequence[str], need_corpus: bool = True) -> Run:
    """Plans the single run that a file or preset describes.

    Args:
        document: The run file or preset, from `read_document`.
        assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
        need_corpus: As in `plan_run`.
    """
    if document.is_study:
        raise UserError(f"{document.source} is a study. Use `attnres sweep`.")
    overrides = run_layer(parse_overrides(assignments), Path.cwd())
    try:
        values = run_layer(document.values, document.folder)
        if "variant" in overrides:
            values = _for_variant(values, overrides["variant"])
        config = validate(RunConfig, merge(values, overrides))
        return plan_run(config, need_corpus)
    except UserError as error:
        raise UserError(f"{document.source}: {error}") from None


def _for_variant(values: Tree, variant: object) -> Tree:
    """`--set variant=` picks another scheme, which keeps those of the file's `residual` settings that it has."""
    scheme = registry.BUILT_IN.get(str(variant))
    if scheme is None or not isinstance(values.get("residual"), dict):
        return values
    known = scheme.settings_class.model_fields
    residual = {key: value for key, value in values["residual"].items() if key in known}
    return values | {"residual": residual}


def warn_of_repetition(runs: Sequence[Run]) -> None:
    """Warns if any of the runs passes over its training data more than once."""
    epochs = [run.epochs for run in runs]
    repeating = [count for count in epochs if count is not None and count > 1]
    if repeating:
        warn(
            f"{len(repeating)} of {len(runs)} runs repeat their training data, for up to {max(repeating):.3g} "
            "epochs. Repeated data bends the scaling curve; use a larger corpus or fewer tokens."
        )


def warn_of_unopened_corpora(runs: Sequence[Run]) -> None:
    """Warns of each corpus that runs were planned without."""
    unopened = {corpus: run for run in runs if run.store is None for corpus in run.config.data.weights}
    for corpus, run in sorted(unopened.items()):
        if not is_remote(corpus):
            if not (run.config.data.mixture and (corpus == STDLIB or Path(corpus).exists())):
                warn(f"The corpus {corpus} does not exist yet. It can be a text, or a store from `attnres prepare`.")
        elif run.config.model.vocab_size is None:
            assumption = f"The counts assume a vocabulary of {ASSUMED_VOCAB_SIZE:,}; set model.vocab_size for another."
            warn(f"The corpus {corpus} was not opened. {assumption}")
        else:
            warn(f"The corpus {corpus} was not opened, so its length and its vocabulary were not checked.")
