"""The benchmarks of training and decoding, from the variants and settings that a user names to their reports.

`experiments.bench` does the measuring. Here its variants are set up as a study of one size, so that they take the
same overrides as any study.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import jax

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig
from attnres_jax.records.files import Record
from experiments.bench import decode, mixing, traffic
from experiments.bench.interleaving import BASELINE
from experiments.bench.traffic import Traffic
from sweeps.placement.target import slice_devices
from sweeps.planning.layering import Document
from sweeps.planning.study import load_study

SHAPE = {
    "model": {"blocks": 16, "width": 512, "heads": 8, "vocab_size": 257},
    "data": {"context": 256},
    "train": {"batch": 4, "steps": 1},
}


class MixingReport(mixing.TrainingCost):
    """What `attnres bench mixing --json` prints. The fields that it inherits are those of the deepest model."""

    by_sublayers: dict[int, mixing.TrainingCost]
    """The cost at each depth."""

    traffic: dict[str, Traffic]
    """The memory traffic of each scheme at the paper's shape. It is counted, and not measured."""

    device: str
    """The number and kind of the devices."""

    repeats: int
    """The number of timed rounds."""

    cpu_time: bool = False
    """Whether the seconds are the process's CPU time, and not those of the wall clock."""


class DecodeReport(Record):
    """What `attnres bench decode --json` prints."""

    by_batch: dict[int, decode.DecodingCost]
    """The cost at each batch size."""

    device: str
    """The kind of the one device that decoded."""

    repeats: int
    """The number of timed rounds."""


def time_mixing(
    variants: Sequence[str],
    repeats: int,
    assignments: Sequence[str] = (),
    depths: Sequence[int] = (),
    cpu_time: bool = False,
) -> MixingReport:
    """Times the loss and gradient of each variant against PreNorm.

    Args:
        variants: Names of schemes. `block_stacked` and `full_stacked` are known too, and `all` is every built-in one.
        repeats: The number of timed rounds.
        assignments: Overrides of `SHAPE` or of any other setting, each as `KEY=VALUE`.
        depths: The numbers of sublayers to measure at. By default there is only that of the settings.
        cpu_time: Whether to count this process's CPU time, which other programs disturb less than the wall clock.
    """
    if cpu_time and jax.default_backend() != "cpu":
        raise UserError("--cpu-time would not see the work of an accelerator. Leave it out, or set JAX_PLATFORMS=cpu.")
    clock = time.process_time if cpu_time else time.perf_counter

    # Every depth is checked before the first is measured.
    configs_by_depth = [variant_configs(variants, [*assignments, _set_depth(depth)]) for depth in depths]
    if not depths:
        configs_by_depth = [variant_configs(variants, assignments)]
    costs = {}
    for configs in configs_by_depth:
        costs[configs[BASELINE].model.sublayers] = mixing.measure(configs, repeats, clock)
    deepest = costs[max(costs)]
    return MixingReport(
        **dict(deepest),
        by_sublayers=costs,
        traffic=traffic.table(),
        device=f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        repeats=repeats,
        cpu_time=cpu_time,
    )


def estimate_mixing(variants: Sequence[str], target: str, assignments: Sequence[str] = ()) -> mixing.CompilerEstimate:
    """Returns the compiler's figures for the loss and gradient on one chip of a TPU slice such as `v5e-4`."""
    configs = variant_configs(variants, assignments)
    return mixing.estimate(configs, chip=slice_devices(target)[0])


def time_decoding(
    variants: Sequence[str], batches: Sequence[int], repeats: int, assignments: Sequence[str] = ()
) -> DecodeReport:
    """Times one decoded token of each variant against PreNorm, at each batch size. See `time_mixing` for the rest."""
    configs = variant_configs(variants, assignments)
    costs = {batch: decode.measure(configs, batch, repeats) for batch in batches}
    return DecodeReport(by_batch=costs, device=jax.devices()[0].device_kind, repeats=repeats)


def variant_configs(variants: Sequence[str], assignments: Sequence[str]) -> dict[str, RunConfig]:
    """Returns the settings of the baseline and of each variant, at `SHAPE` with the overrides applied."""
    mixing.register_stacked()
    expanded = [name for variant in variants for name in (BUILT_IN_SCHEMES if variant == "all" else [variant])]
    names = list(dict.fromkeys([BASELINE, *expanded]))
    document = Document("bench", {"base": SHAPE, "sizes": ["bench"], "variants": names}, Path.cwd())
    study = load_study(document, assignments)
    configs = {variant: run.config for (_, variant), run in study.cells.items()}
    if BASELINE not in configs or any(config.model.vocab_size is None for config in configs.values()):
        raise UserError(f"A benchmark needs the variant {BASELINE}, and model.vocab_size.")
    return configs


def _set_depth(sublayers: int) -> str:
    if sublayers % 2 != 0:
        raise UserError(f"--sublayers must be even, as a transformer block has two; got {sublayers}.")
    return f"model.blocks={sublayers // 2}"
