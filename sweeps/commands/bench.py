"""`attnres bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from attnres_jax import runtime
from experiments import bench_mixing
from sweeps.layering import Document
from sweeps.output import note, print_json, print_table
from sweeps.study import load_study


def mixing(assignments: Sequence[str], variants: Sequence[str], repeats: int, as_json: bool) -> int:
    names = list(dict.fromkeys([bench_mixing.BASELINE, *variants]))
    values = {"base": bench_mixing.SHAPE, "sizes": ["bench"], "variants": names}
    study = load_study(Document("bench mixing", values, Path.cwd()), assignments)
    runtime.configure()
    jax.config.update("jax_enable_compilation_cache", False)  # Compile times must be real.
    configs = {variant: run.config for (_, variant), run in study.cells.items()}
    found: dict[str, Any] = bench_mixing.summarize(bench_mixing.measure(configs, repeats, note))
    device = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    if as_json:
        print_json({**found, "device": device, "repeats": repeats})
        return 0
    rows = [
        [
            name,
            "{:.3f} ({:.3f} to {:.3f})".format(found["step_ratio"][name], *found["step_ratio_quartiles"][name]),
            *(f"{found[key][name]:.3f}" for key in ("memory_ratio", "step_seconds", "compile_seconds")),
        ]
        for name in configs
    ]
    header = ["variant", "time ratio (quartiles)", "temporary memory ratio", "seconds", "compile seconds"]
    print_table(f"Loss and gradient on {device}, median of {repeats} interleaved rounds", header, rows)
    return 0
