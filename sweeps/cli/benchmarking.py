"""Measuring speed and memory: `attnres bench mixing`, `decode` and `sweep`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnres_jax.base.errors import UserError
from sweeps.cli.arguments import Assignments, Json, Preset
from sweeps.cli.output import print_json, print_table

if TYPE_CHECKING:
    from experiments.bench.interleaving import StepTimes
    from experiments.bench.mixing import CompilerEstimate
    from sweeps.checkups.benchmarks import DecodeReport, MixingReport
    from sweeps.checkups.overhead import OverheadReport, Spread

Variants = Annotated[
    list[str] | None,
    typer.Option(
        "--variant",
        metavar="NAME",
        help="Time this scheme, in place of the usual three. `all` is every built-in one. Repeatable.",
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="Time this file's schemes, in place of the usual three. Repeatable."),
]
Rounds = Annotated[int, typer.Option("--repeats", min=1, help="Timed rounds over all variants.")]

_USUAL_VARIANTS = ("block", "full", "block_stacked")
_USUAL_BATCHES = (1, 16)
_TIME_COLUMNS = ("variant", "time ratio (quartiles)", "seconds", "compile seconds")


def mixing(
    assignments: Assignments = None,
    variant: Variants = None,
    sublayers: Annotated[list[int] | None, typer.Option(min=2, help="Measure at this depth. Repeatable.")] = None,
    repeats: Rounds = 9,
    target: Annotated[
        str | None, typer.Option(metavar="SLICE", help="Run nothing: estimate for one chip of a slice like v5e-4.")
    ] = None,
    as_json: Json = False,
    plugin: Plugins = None,
    cpu_time: Annotated[bool, typer.Option("--cpu-time", help="Count CPU time, for a CPU that others use.")] = False,
) -> None:
    """Time the loss and gradient of block, full and block_stacked against prenorm."""
    from attnres_jax.parallel import runtime
    from sweeps.checkups import benchmarks

    variant, assignments = _with_plugins(plugin, variant, assignments)
    if target and sublayers:
        raise UserError("--target takes one depth. Give it as --set model.blocks=N.")
    if target:
        estimate = benchmarks.estimate_mixing(variant or ["block"], target, assignments)
        if as_json:
            print_json(estimate.to_json())
        else:
            _print_estimate(estimate)
        return

    runtime.configure()
    report = benchmarks.time_mixing(variant or _USUAL_VARIANTS, repeats, assignments, sublayers or [], cpu_time)
    if as_json:
        print_json(report.to_json())
    else:
        _print_traffic(report)
        _print_mixing(report)


def decode(
    assignments: Assignments = None,
    variant: Variants = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="Measure at this batch size. By default 1 and 16. Repeatable.")
    ] = None,
    repeats: Rounds = 101,
    as_json: Json = False,
    plugin: Plugins = None,
) -> None:
    """Time a decoded token of block, full and block_stacked against prenorm."""
    from attnres_jax.parallel import runtime
    from sweeps.checkups import benchmarks

    variant, assignments = _with_plugins(plugin, variant, assignments)
    runtime.configure()
    report = benchmarks.time_decoding(variant or _USUAL_VARIANTS, batch or _USUAL_BATCHES, repeats, assignments)
    if as_json:
        print_json(report.to_json())
    else:
        _print_decoding(report)


def bench_sweep(
    study: Preset = "quickstart",
    assignments: Assignments = None,
    steps: Annotated[int, typer.Option(min=2, help="The steps of each run.")] = 10,
    repeats: Annotated[
        int, typer.Option(min=1, help="How many sweeps are timed, each with a warm compilation cache.")
    ] = 3,
    as_json: Json = False,
) -> None:
    """Time what a sweep does around its training steps."""
    from sweeps.checkups.overhead import measure_overhead

    report = measure_overhead(study, steps, repeats, assignments or [])
    if as_json:
        print_json(report.to_json())
    else:
        _print_overhead(report)


def _with_plugins(
    plugins: list[Path] | None, variants: list[str] | None, assignments: list[str] | None
) -> tuple[list[str], list[str]]:
    """Returns the variants with the plugins' schemes added, and the assignments with one that lists the plugins."""
    from attnres_jax.contract.suite import schemes_of

    if not plugins:
        return variants or [], assignments or []
    names = [name for plugin in plugins for name in schemes_of(plugin)]
    listing = json.dumps([str(plugin) for plugin in plugins], ensure_ascii=False)
    return [*(variants or []), *names], [f"plugins={listing}", *(assignments or [])]


def _print_traffic(report: "MixingReport") -> None:
    from experiments.bench.traffic import BLOCKS, SUBLAYERS

    rows = []
    for name, traffic in report.traffic.items():
        ours = "-" if traffic.ours is None else f"{traffic.ours:.1f}"
        rows.append([name, traffic.paper, ours])
    title = f"Forward traffic per token and sublayer, in widths, at L = {SUBLAYERS} and N = {BLOCKS}"
    print_table(title, ["variant", "the paper's", "ours, counted"], rows)


def _print_mixing(report: "MixingReport") -> None:
    rows = []
    for depth, cost in report.by_sublayers.items():
        columns = [cost.compile_seconds, cost.memory_ratio, cost.compile_ratio]
        rows += _time_rows(depth, cost, columns)
    title = f"Loss and gradient on {report.device}, median of {report.repeats} interleaved rounds"
    if report.cpu_time:
        title += ", in CPU time"
    print_table(title, ["sublayers", *_TIME_COLUMNS, "temporary memory ratio", "compile ratio"], rows)
    for depth, cost in report.by_sublayers.items():
        rate = f"{cost.matmul_flops_per_second / 1e9:,.0f} GFLOP/s"
        print(f"At {depth} sublayers, prenorm reaches {cost.matmul_share:.0%} of a plain matmul's {rate}.")


def _print_decoding(report: "DecodeReport") -> None:
    rows = []
    for batch, cost in report.by_batch.items():
        rows += _time_rows(batch, cost, [cost.compile_seconds])
    title = f"One token on one {report.device}, median of {report.repeats} interleaved rounds"
    print_table(title, ["batch", *_TIME_COLUMNS], rows)


def _time_rows(label: int, times: "StepTimes", more_columns: Sequence[dict[str, float]]) -> list[list[str]]:
    """Returns a row for each variant: the label, its name, its times, and its value in each further column."""
    rows = []
    for name, ratio in times.step_ratio.items():
        lower, upper = times.step_ratio_quartiles[name]
        figures = [f"{column[name]:#.4g}" for column in (times.step_seconds, *more_columns)]
        rows.append([str(label), name, f"{ratio:.3f} ({lower:.3f} to {upper:.3f})", *figures])
    return rows


def _print_estimate(estimate: "CompilerEstimate") -> None:
    columns = {
        "traffic ratio": estimate.traffic_ratio,
        "in HBM alone": estimate.hbm_ratio,
        "temporary memory ratio": estimate.memory_ratio,
        "cycles outside kernels, ratio": estimate.cycle_ratio,
    }
    rows = []
    for name, accessed in estimate.traffic_bytes.items():
        ratios = [f"{column[name]:.3f}" for column in columns.values()]
        rows.append([name, f"{accessed / 1e9:.2f}", *ratios])
    title = f"The compiler's estimate for loss and gradient on one {estimate.estimated_for}. Nothing ran."
    print_table(title, ["variant", "GB accessed", *columns], rows)


def _print_overhead(report: "OverheadReport") -> None:
    def cell(spread: "Spread") -> str:
        return f"{spread.median:.2f} ({spread.low:.2f} to {spread.high:.2f})"

    alone = dict(report.alone)
    rows = [[activity, cell(in_sweep), cell(alone[activity])] for activity, in_sweep in report.in_sweep]
    title = f"Seconds outside training steps with a warm compilation cache, median and range of {report.repeats}"
    print_table(title, ["", "mean run of the sweep", "its slowest run, in a process of its own"], rows)
