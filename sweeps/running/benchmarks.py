"""`attnres bench mixing` and `attnres bench decode`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig
from attnres_jax.parallel import runtime
from experiments import bench
from experiments.bench import decode as decode_bench
from experiments.bench import mixing as mixing_bench
from experiments.bench import stacked, traffic
from sweeps.cli.output import note, print_json, print_table
from sweeps.planning.layering import Document
from sweeps.planning.study import load_study
from sweeps.planning.target import slice_devices


def mixing(
    assignments: Sequence[str], variants: Sequence[str], depths: Sequence[int], repeats: int, as_json: bool
) -> int:
    if odd := [depth for depth in depths if depth % 2]:
        raise UserError(f"--sublayers must be even, as a transformer block has two; got {odd[0]}.")
    layers = [[f"model.blocks={depth // 2}"] for depth in depths] or [[]]
    shapes = [_configs([*assignments, *layer], variants) for layer in layers]
    _start()
    found = {one[bench.BASELINE].model.sublayers: mixing_bench.measure(one, repeats, note) for one in shapes}
    if as_json:
        last = found[max(found)]
        print_json({**last, "by_sublayers": found, "traffic": traffic.table(), "device": _device(), "repeats": repeats})
        return 0
    title = f"Forward traffic per token and sublayer, in widths, at L = {traffic.SUBLAYERS} and N = {traffic.BLOCKS}"
    rows = [[name, one["paper"], f"{one['ours']:.1f}" if one["ours"] else "-"] for name, one in traffic.table().items()]
    print_table(title, ["variant", "the paper's", "ours, counted"], rows)
    columns = {"temporary memory ratio": "memory_ratio", "compile ratio": "compile_ratio"}
    _print_times(f"Loss and gradient on {_device()}", "sublayers", found, repeats, columns)
    for depth, one in found.items():
        rate = one["matmul_flops_per_second"] / 1e9
        print(
            f"At {depth} sublayers, prenorm reaches {one['matmul_share']:.0%} of a plain matmul's {rate:,.0f} GFLOP/s."
        )
    return 0


def estimate(assignments: Sequence[str], variants: Sequence[str], target: str, as_json: bool) -> int:
    configs, chip = _configs(assignments, variants), slice_devices(target)[0]
    found = mixing_bench.estimate(configs, chip, note)
    if as_json:
        print_json({**found, "estimated_for": chip.device_kind})
        return 0
    ratios = {
        "traffic ratio": "traffic_ratio",
        "in HBM alone": "hbm_ratio",
        "temporary memory ratio": "memory_ratio",
        "cycles outside kernels, ratio": "cycle_ratio",
    }
    rows = [
        [name, f"{size / 1e9:.2f}", *(f"{found[key][name]:.3f}" for key in ratios.values())]
        for name, size in found["traffic_bytes"].items()
    ]
    title = f"The compiler's estimate for loss and gradient on one {chip.device_kind}. Nothing ran."
    print_table(title, ["variant", "GB accessed", *ratios], rows)
    return 0


def decode(
    assignments: Sequence[str], variants: Sequence[str], batches: Sequence[int], repeats: int, as_json: bool
) -> int:
    configs = _configs(assignments, variants)
    _start()
    found = {batch: decode_bench.measure(configs, batch, repeats, note) for batch in batches}
    device = jax.devices()[0].device_kind
    if as_json:
        print_json({"by_batch": found, "device": device, "repeats": repeats})
    else:
        _print_times(f"One token on one {device}", "batch", found, repeats, {})
    return 0


def _configs(assignments: Sequence[str], variants: Sequence[str]) -> dict[str, RunConfig]:
    stacked.register()
    values = {"base": bench.SHAPE, "sizes": ["bench"], "variants": list(dict.fromkeys([bench.BASELINE, *variants]))}
    study = load_study(Document("bench", values, Path.cwd()), assignments)
    configs = {variant: run.config for (_, variant), run in study.cells.items()}
    if bench.BASELINE not in configs or any(config.model.vocab_size is None for config in configs.values()):
        raise UserError(f"A benchmark needs the variant {bench.BASELINE}, and model.vocab_size.")
    return configs


def _start() -> None:
    runtime.configure()
    jax.config.update("jax_enable_compilation_cache", False)  # Compile times must be real.


def _device() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def _print_times(title: str, axis: str, found: dict[int, dict[str, Any]], repeats: int, more: dict[str, str]) -> None:
    columns = {"seconds": "step_seconds", "compile seconds": "compile_seconds"} | more
    rows = [
        [
            place,
            name,
            "{:.3f} ({:.3f} to {:.3f})".format(ratio, *one["step_ratio_quartiles"][name]),
            *(f"{one[key][name]:#.4g}" for key in columns.values()),
        ]
        for place, one in found.items()
        for name, ratio in one["step_ratio"].items()
    ]
    header = [axis, "variant", "time ratio (quartiles)", *columns]
    print_table(f"{title}, median of {repeats} interleaved rounds", header, rows)
