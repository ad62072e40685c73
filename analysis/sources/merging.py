"""Joining several sources of one study.

This checks that the sources can be read as one. Whether their rows agree is checked once the user's filters have
applied, in `rows.repeats` and `selection`.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import pandas as pd

from analysis.sources import names
from analysis.sources.run_table import Design, Runs
from analysis.sources.tables.roles import SCALE
from attnres_jax.base.errors import UserError
from attnres_jax.records.status import Status
from attnres_jax.records.study import MISMATCHES

_RUN = ["variant", "size", "seed"]
# Rows cannot be paired, or put on one axis of compute, if only some have these.
_ALL_OR_NONE = ("variant", "size", *SCALE)


def merge(parts: Sequence[Runs]) -> Runs:
    """Returns the rows of all parts, each with its source in the column `origin`."""
    _check_alike(parts)
    warnings = _distinct(part.warnings for part in parts)
    is_ours = all(part.is_ours for part in parts)
    unchecked = [field for field in MISMATCHES if len({field in part.frame for part in parts}) > 1]
    if unchecked:
        warnings.append(f"Only some sources give {names.listing(unchecked)}, so the others may differ in that.")
    if not is_ours and any(part.is_ours for part in parts):
        warnings.append("The sources may count FLOPs in different ways. With --convention 6nd they are counted alike.")

    provenance = {}
    for key in _distinct(part.provenance for part in parts):
        values = [part.provenance[key] for part in parts if key in part.provenance]
        provenance[key] = "; ".join(dict.fromkeys(values))
    return Runs(
        " + ".join(part.source for part in parts),
        _joined_rows(parts),
        warnings,
        provenance,
        settings=tuple(_distinct(part.settings for part in parts)),
        possible_settings=tuple(_distinct(part.possible_settings for part in parts)),
        loss_unit=parts[0].loss_unit,
        higher_is_better=parts[0].higher_is_better,
        is_ours=is_ours,
        design=_joined_design(parts, warnings),
        trials=_joined_trials([part.trials for part in parts]),
        curves=_joined_details([part.curves for part in parts], "step"),
        dynamics=_joined_details([part.dynamics for part in parts], "sublayer"),
        validation_set=parts[0].validation_set,
        notes=_distinct(part.notes for part in parts),
        notices=_distinct(part.notices for part in parts),
    )


def _distinct[T](groups: Iterable[Iterable[T]]) -> list[T]:
    return list(dict.fromkeys(itertools.chain.from_iterable(groups)))


def _check_alike(parts: Sequence[Runs]) -> None:
    first = parts[0]
    for other in parts[1:]:
        if other.loss_unit != first.loss_unit:
            raise UserError(
                f"The losses of {first.source} are in {first.loss_unit}, and those of {other.source} in "
                f"{other.loss_unit}. Choose the same loss with --column loss=HEADER, or fit them apart."
            )
        for role in _ALL_OR_NONE:
            if (role in first.frame) != (role in other.frame):
                has, lacks = (first, other) if role in first.frame else (other, first)
                raise UserError(
                    f"{has.source} has a column for {role}, and {lacks.source} has none. "
                    f"Add the column, or ignore it in tables with --column {role}=none."
                )


def _joined_rows(parts: Sequence[Runs]) -> pd.DataFrame:
    frames = []
    for part in parts:
        frame = part.frame.assign(origin=part.source)
        if "status" not in frame:
            frame["status"] = Status.FINISHED.value
        # A table gives these as text, and a study's records as numbers.
        for role in ("seed", "warmup"):
            if role in frame and pd.api.types.is_numeric_dtype(frame[role]):
                frame[role] = frame[role].map("{:.15g}".format)
        frames.append(frame)
    rows = pd.concat(frames, ignore_index=True)
    for role in ("seed", "run"):
        if role in rows:
            rows[role] = rows[role].fillna("")
    if not any(part.is_ours for part in parts):
        for role in ("variant", "size"):
            if role in rows:
                rows[role] = names.unify_spellings(rows[role])
    return rows


def _joined_design(parts: Sequence[Runs], warnings: list[str]) -> Design | None:
    designs = {part.source: part.design for part in parts if part.design is not None}
    if not designs:
        return None
    first_source, first = next(iter(designs.items()))
    for source, design in designs.items():
        if design.report != first.report or bool(design.budgets) != bool(first.budgets):
            raise UserError(f"{first_source} and {source} are not of one study: they differ in `report` or `budgets`.")
    study_names = {design.name or "unnamed" for design in designs.values()}
    if len(study_names) > 1:
        warnings.append(f"Merged studies with different names: {names.listing(sorted(study_names))}.")

    # The only variant of a study is its baseline by default, which counts only if it is named like one.
    comparisons = [part.design for part in parts if part.design and part.frame.variant.nunique() > 1]
    baselines = {design.baseline for design in comparisons if design.baseline is not None}
    if not baselines:
        baselines = set(names.BASELINES) & {design.baseline for design in designs.values()}
    if len(baselines) > 1:
        warnings.append(f"The sources name different baselines: {names.listing(sorted(baselines))}. Use --baseline.")
    return dataclasses.replace(
        first,
        baseline=baselines.pop() if len(baselines) == 1 else None,
        budgets=tuple(sorted(_distinct(design.budgets for design in designs.values()))),
        # A study can only excuse a mismatch among its own runs, so all of them must allow it.
        allow_mismatch=tuple(
            field for field in first.allow_mismatch if all(field in one.allow_mismatch for one in designs.values())
        ),
    )


def _joined_trials(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """A trial's folder is named after its identity. Of several copies, one with a loss is kept."""
    trials = _stacked(frames)
    if "folder" not in trials:
        return trials
    with_losses_first = trials.sort_values("loss", kind="stable")
    return with_losses_first.drop_duplicates(["variant", "size", "folder"]).sort_index()


def _joined_details(frames: Sequence[pd.DataFrame], key: str) -> pd.DataFrame:
    details = _stacked(frames)
    return details if details.empty else details.drop_duplicates([*_RUN, key], ignore_index=True)


def _stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    filled = [frame.astype({"seed": str}) if "seed" in frame else frame for frame in frames if not frame.empty]
    return pd.concat(filled, ignore_index=True) if filled else pd.DataFrame()
