"""Running a study from Python, as `attnres sweep` does from a shell."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from analysis import Analysis
from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import locate
from sweeps.planning.layering import Document, parse_document, read_document
from sweeps.planning.study import Study, load_study
from sweeps.running.sweep import sweep


def run(
    study: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | Literal["auto"] | None = None,
) -> Analysis:
    """Trains the runs of a study that `out` lacks, writes the tables and the report there, and returns the analysis.

    The runs train in child processes, so it works in a notebook. If it is interrupted, the same call resumes it.

    Args:
        study: The name of a preset, the path of a study file, or what such a file holds as a dictionary. The relative
            paths in a dictionary start at the working directory.
        out: A new or empty folder, or one that holds this study. It may be a `gs://` URL.
        overrides: Values by dotted key, such as `{"train.steps": 100}`, as `--set` gives them.
        jobs: How many runs train at once. By default the study's own `jobs` decides.

    Returns:
        The fits and verdicts. If some runs diverged or failed, a warning says so and the rest are fitted.

    Raises:
        UserError: The study or the folder is wrong, or too few runs finished to compare anything.

    Examples:
        >>> import sweeps
        >>> study = {
        ...     "name": "first",
        ...     "base": {"data": {"context": 16, "eval_tokens": 1024}, "train": {"batch": 8, "steps": 40}},
        ...     "sizes": {"1x8": {"model": {"blocks": 1, "width": 8, "heads": 1}}},
        ...     "variants": ["prenorm", "block"],
        ... }
        >>> result = sweeps.run(study, "out/first", overrides={"optimizer.lr": 0.03})
        >>> sorted(result.runs["variant"])
        ['block', 'prenorm']
    """
    changes = dict(overrides or {})
    if jobs is not None:
        changes["jobs"] = jobs
    assignments = [f"{key}={_as_text(value)}" for key, value in changes.items()]
    loaded = load_study(_document(study), assignments)
    _check_that_workers_know_the_schemes(loaded)

    conclusion = sweep(loaded, locate(str(out)))
    if conclusion.unfinished:
        warn(conclusion.describe_unfinished())
    if conclusion.result is None:
        raise UserError(f"Nothing was fitted on this host. `attnres status {conclusion.folder}` shows the runs.")
    return conclusion.result


def _document(study: str | os.PathLike[str] | Mapping[str, Any]) -> Document:
    if isinstance(study, Mapping):
        # Through text, a dictionary meets the same checks and limits as a file.
        return parse_document(_as_text(study).encode(), "the study", Path.cwd())
    if isinstance(study, str):
        return read_document(study, ["studies"])
    return read_document(str(Path(study).absolute()), ["studies"])


def _as_text(value: Any) -> str:
    """Returns a setting as JSON, which is also YAML."""
    try:
        return json.dumps(value, default=_plain, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A study can hold only what a YAML file can: {error}") from None


def _plain(value: object) -> Any:
    """Converts the other types in which a notebook is likely to have its settings."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"got {value!r}.")


def _check_that_workers_know_the_schemes(study: Study) -> None:
    for cell in study.cells.values():
        config = cell.config
        if config.own_parts and not config.plugins:
            kind, name = config.own_parts[0]
            raise UserError(
                f"The {kind} '{name}' is registered only in this process, and runs train in others. Save it "
                "in a Python file, in a notebook with %%writefile, and list that file under `base.plugins`."
            )
