"""A run's `metrics.jsonl`, which grows by a line at a time while the run trains.

Each line ends with a checksum of its values. Lines from before version 0.2 have none, and are read unchecked.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pydantic

from attnres_jax.base.messages import warn
from attnres_jax.base.paths import check_fences, is_remote, write_bytes
from attnres_jax.records.files import VersionedRecord, with_checksum

METRICS = "metrics.jsonl"
# The fields of a line of diagnostics, each with an entry per sublayer.
MAGNITUDES = ("hidden_rms", "output_rms", "sublayer_grad_norm", "depth_entropy")


class MetricsLine(VersionedRecord):
    """One line. It reports on training (`loss`), on validation (`val_loss`) or on the magnitudes by sublayer."""

    # What a later version logs still reaches the curves.
    model_config = pydantic.ConfigDict(extra="allow")

    step: int
    """The number of updates so far."""

    tokens: int
    """The tokens trained on so far."""

    expert_imbalance: float | None = None
    """The busiest expert's load over the mean load, averaged over the layers that have experts."""

    grad_norm: float | None = None
    """The mean norm of the gradient since the last such line, before clipping."""

    loss: float | None = None
    """The mean training loss since the last such line, in nats per token."""

    lr: float | None = None

    mfu: float | None = None
    """The share of the devices' peak FLOP/s that was used, where that peak is known."""

    tokens_per_second: float | None = None
    """The throughput of all devices together since the last such line."""

    val_loss: float | None = None
    """The validation loss in nats per token."""

    eval_losses: dict[str, float] | None = None
    """The same on each of `data.eval_corpora`, by name."""

    scheme_loss: float | None = None
    """The mean of the term that the scheme adds to the loss, since the last such line. `loss` is without it."""

    scheme: dict[str, Any] | None = None
    """The mean of each value that the scheme logs, by name, with an entry per call. Null stands for NaN or infinity."""

    depth_entropy: list[float] | None = None
    """The entropy of each sublayer's depth weights in nats. Only AttnRes has it."""

    hidden_rms: list[float] | None = None
    """The root mean square of the carry after each sublayer."""

    output_rms: list[float] | None = None
    """The root mean square of each sublayer's output."""

    sublayer_grad_norm: list[float] | None = None
    """The mean norm of the gradient of each sublayer's own weights, before clipping."""


@functools.cache  # One command may read a file several times.
def _warn_once(message: str) -> None:
    warn(message)


def read_metrics(run_folder: Path, on_damage: Callable[[str], None] = _warn_once) -> list[MetricsLine]:
    """Returns a run's sound lines.

    Args:
        run_folder: The run's folder.
        on_damage: Is given one sentence that names the damaged lines, if there are any. A last line without an end
            is not among them: it is still being written, or a crash cut it short.
    """
    return [line for line, _ in _sound_lines(run_folder / METRICS, on_damage)]


def append_metrics(run_folder: Path, lines: Sequence[MetricsLine]) -> None:
    path = run_folder / METRICS
    if is_remote(path):
        # An object cannot be appended to.
        write_bytes(path, _content(path) + _as_text(lines).encode())
        return
    check_fences()
    with path.open("a", encoding="utf-8") as file:
        file.write(_as_text(lines))


def rewind_metrics(run_folder: Path, step: int, source: Path | None = None, validates_again: bool = False) -> None:
    """Leaves the lines up to `step`, and drops those that a resumed run is about to write again.

    Args:
        run_folder: The run's folder.
        step: The step that it resumes from.
        source: The folder of the run whose fork it starts from, and whose lines it takes over. By default its own.
        validates_again: Whether it will log the validation loss of `step` itself, as it does at its last step.
    """
    kept = []
    for line, text in _sound_lines((source or run_folder) / METRICS, _warn_once):
        is_repeated = validates_again and line.step == step and line.val_loss is not None
        if line.step <= step and not is_repeated:
            kept.append(text + b"\n")
    write_bytes(run_folder / METRICS, b"".join(kept))


def _sound_lines(path: Path, on_damage: Callable[[str], None]) -> list[tuple[MetricsLine, bytes]]:
    texts = _content(path).split(b"\n")
    lines = []
    damaged = []
    for number, text in enumerate(texts, start=1):
        line = _parse(text, path)
        if line is not None:
            lines.append((line, text))
        elif text.strip() and number < len(texts):
            damaged.append(number)
    if damaged:
        on_damage(_describe_damage(path, damaged))
    return lines


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _parse(text: bytes, path: Path) -> MetricsLine | None:
    """Returns None for what we could not have written. A newer format shows in `run.json`, so here it is damage."""
    try:
        values = json.loads(text, parse_float=_finite, parse_constant=_finite)
        return MetricsLine.from_stored_json(values, path)
    except (ValueError, RecursionError):
        return None


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not finite.")
    return number


def _describe_damage(path: Path, numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"{path} is damaged at line {numbers[0]}, which is left out."
    return f"{path} is damaged at line {numbers[0]} and {len(numbers) - 1} more, which are left out."


def _as_text(lines: Sequence[MetricsLine]) -> str:
    return "".join(json.dumps(with_checksum(line.to_stored_json()), allow_nan=False) + "\n" for line in lines)
