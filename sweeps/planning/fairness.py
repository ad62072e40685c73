"""Refusing a study whose losses could not be compared.

The analysis refuses such comparisons too, but only after the compute is spent. Both take the fields that must agree
from `attnres_jax/records/study.py`.
"""

from collections.abc import Iterator, Mapping

from attnres_jax.base.errors import UserError
from attnres_jax.records.run import RunFacts
from attnres_jax.records.study import SHARED_BY_ALL, SHARED_BY_SIZE, Mismatch, SizeField
from sweeps.planning.expansion import Cell
from sweeps.planning.runs import Run
from sweeps.planning.study_config import StudyConfig

# How far the parameters of two shapes may differ. At the paper's exponent 2% is worth about 0.001 nats.
_MOST_PARAMS_RATIO = 1.02


def check_fairness(config: StudyConfig, cells: Mapping[Cell, Run]) -> None:
    """Raises a `UserError` about the first run that differs from the baseline in a field that is not allowed to."""
    facts = {cell: run.describe() for cell, run in cells.items()}
    baseline = config.baseline_name
    first_size, _ = next(iter(cells))
    for run in facts.values():
        for field, other in _mismatches(run, facts[first_size, baseline], facts[run.size, baseline]):
            if field not in config.allow_mismatch:
                raise UserError(
                    f"{run.size} {run.variant} and {other.size} {baseline} differ in {field}, so their losses are "
                    f"not comparable. To compare them anyway, add {field} to allow_mismatch."
                )
    if config.report == "depth":
        _check_shapes({size: run for (size, variant), run in cells.items() if variant == baseline})


def _check_shapes(by_size: Mapping[str, Run]) -> None:
    """A study of depth compares its sizes with one another, so they may differ in nothing but their shape."""
    first_size, first = next(iter(by_size.items()))
    size_by_depth: dict[int, str] = {}
    for size, run in by_size.items():
        other = size_by_depth.setdefault(run.config.model.blocks, size)
        if other != size:
            raise UserError(f"`report: depth` needs one size for each depth, but {other} and {size} are equally deep.")
        if run.account.tokens != first.account.tokens:
            raise UserError(
                f"`report: depth` needs equal tokens, but {first_size} has {first.account.tokens:,} and {size} "
                f"{run.account.tokens:,}. Give the length under `base`, as train.tokens or train.steps."
            )
    params = {size: run.account.params for size, run in by_size.items()}
    smallest = min(params, key=params.__getitem__)
    largest = max(params, key=params.__getitem__)
    if params[largest] > _MOST_PARAMS_RATIO * params[smallest]:
        raise UserError(
            f"`report: depth` needs equal parameters, within {_MOST_PARAMS_RATIO - 1:.0%}, but {smallest} has "
            f"{params[smallest]:,} and {largest} {params[largest]:,}. model.mlp_width can even them out."
        )


def _mismatches(run: RunFacts, first: RunFacts, partner: RunFacts) -> Iterator[tuple[Mismatch, RunFacts]]:
    """Yields each field in which `run` differs from a baseline run, together with that run.

    Its data are held against those of `first`, at the first size, and the rest against `partner`, at its own size.
    """
    # A run that is planned without its corpus has no fingerprints to compare.
    if run.fingerprints:
        for data_field in SHARED_BY_ALL:
            if run.fingerprints[data_field] != first.fingerprints.get(data_field):
                yield data_field, first
    for size_field in differing_size_fields(run, partner):
        yield size_field, partner


def differing_size_fields(one: RunFacts, other: RunFacts) -> list[SizeField]:
    """Returns the fields of `SHARED_BY_SIZE` in which two runs differ."""
    fields = [field for field in SHARED_BY_SIZE if getattr(one, field) != getattr(other, field)]
    # Equally many steps are the same warm-up, even where another batch makes them another share of the run.
    if one.warmup_steps is not None and one.warmup_steps == other.warmup_steps:
        return [field for field in fields if field != "warmup"]
    return fields
