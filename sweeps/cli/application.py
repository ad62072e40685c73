"""The `attnres` command: its arguments, and how errors end it."""

import sys
from typing import Annotated

import typer

from attnres_jax.base.errors import UserError
from sweeps.cli.output import note
from sweeps.running.startup import spare_the_collector

app = typer.Typer(
    help="Scaling-law studies of residual connections.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
bench = typer.Typer(help="Measure speed and memory.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(bench, name="bench")
launch = typer.Typer(help="Start a sweep on a cluster.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(launch, name="launch")

Out = Annotated[str, typer.Option(metavar="DIR", help="The output folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the commands and change nothing.")]
RunFolders = Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Folders of finished runs.")]
Variants = Annotated[list[str] | None, typer.Option("--variant", metavar="NAME", help="Instead of those. Repeatable.")]
Rounds = Annotated[int, typer.Option("--repeats", min=1, help="Timed rounds over all variants.")]
Preset = Annotated[str, typer.Argument(help="A preset's name or a YAML file.")]


@app.command()
def sweep(study: Preset, out: Out, assignments: Assignments = None) -> None:
    """Train the runs of a study that are missing, then fit and report."""
    from sweeps.cli._sweep import sweep

    raise typer.Exit(sweep(study, out, assignments or []))


@app.command()
def train(
    run: Preset,
    out: Out,
    assignments: Assignments = None,
    cpu_devices: Annotated[int | None, typer.Option(metavar="N", help="Split the CPU into N devices.")] = None,
) -> None:
    """Train one run, or resume it."""
    from sweeps.cli._train import train

    raise typer.Exit(train(run, out, assignments or [], cpu_devices))


@app.command()
def fit(
    source: Annotated[str, typer.Argument(help="A study's folder, a table, or `paper`.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write the report here.")] = None,
    as_json: Json = False,
    form: Annotated[str | None, typer.Option(help="power, floor, chinchilla or isoflop.")] = None,
    baseline: Annotated[str | None, typer.Option(metavar="NAME", help="By default prenorm.")] = None,
    at: Annotated[float | None, typer.Option(metavar="FLOPS", help="Read the curves at this compute.")] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="ROLE=HEADER", help="Repeatable.")] = None,
    unit: Annotated[list[str] | None, typer.Option(metavar="ROLE=UNIT", help="Such as flops=GFLOPs.")] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="EXPR", help="Such as 'loss < 3.44'.")] = None,
    perplexity: Annotated[bool, typer.Option("--perplexity", help="The losses are perplexities.")] = False,
    convention: Annotated[str, typer.Option(help="How to count FLOPs: full or 6nd.")] = "full",
    allow_mismatch: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Compare runs that differ in FIELD. Repeatable.")
    ] = None,
) -> None:
    """Fit scaling laws and compute multipliers."""
    from sweeps.cli._fit import fit

    options = {"form": form, "baseline": baseline, "at": at, "perplexity": perplexity, "convention": convention}
    lists = {"where": where or [], "allow_mismatch": allow_mismatch or []}
    raise typer.Exit(fit(source, out, as_json, column or [], unit or [], **options, **lists))


@app.command()
def plan(
    source: Preset,
    assignments: Assignments = None,
    as_json: Json = False,
    target: Annotated[
        str | None, typer.Option(metavar="SLICE", help="Compile for a TPU slice, such as v5e-256.")
    ] = None,
    utilisation: Annotated[float, typer.Option(help="The share of peak FLOP/s that chip-hours assume.")] = 0.4,
) -> None:
    """List the runs of a study or a run with their parameters, tokens and FLOPs. Trains nothing."""
    from sweeps.cli._plan import plan

    raise typer.Exit(plan(source, assignments or [], as_json, target, utilisation))


@app.command()
def status(folder: Annotated[str, typer.Argument(help="A study's or a run's folder.")], as_json: Json = False) -> None:
    """Show how far each run has come."""
    from sweeps.cli._status import status

    raise typer.Exit(status(folder, as_json))


@app.command()
def prepare(
    sources: Annotated[list[str], typer.Argument(help="Text, JSON Lines or Parquet files, folders, or tfds:NAME.")],
    out: Out,
    tokenizer: Annotated[str | None, typer.Option(help="bytes (the default), or a Hugging Face name or file.")] = None,
    separator: Annotated[str | None, typer.Option(metavar="TOKEN", help="Ends each document.")] = None,
    field: Annotated[str, typer.Option(help="The field of a record that holds its text.")] = "text",
    validation_share: Annotated[float, typer.Option(help="Of the documents.")] = 0.01,
    dtype: Annotated[str | None, typer.Option(help="The sources are token files: uint16 or uint32.")] = None,
    vocab_size: Annotated[int | None, typer.Option(min=1, help="Of such token files.")] = None,
) -> None:
    """Make a token store, or resume making it."""
    from sweeps.cli._prepare import Options, prepare

    options = Options(tokenizer, separator, field, validation_share, dtype, vocab_size)
    raise typer.Exit(prepare(sources, out, options))


@app.command()
def inspect(
    runs: RunFolders,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="By default inspection/ in the first run.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Validation tokens for the losses.")] = 16_384,
    as_json: Json = False,
) -> None:
    """Depth weights, the mixing matrix, dropped sublayers and rank collapse, from finished runs."""
    from sweeps.cli._inspect import inspect

    raise typer.Exit(inspect(runs, out, tokens, as_json))


@app.command()
def collapse(
    seeds: Annotated[int, typer.Option(min=1, max=500)] = 20,
    layers: Annotated[int, typer.Option(min=1, max=48)] = 12,
    variant: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Schemes to measure. Repeatable.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write figures and JSON here.")] = None,
    as_json: Json = False,
) -> None:
    """The rank-collapse experiment of Dong et al. on random networks, and on the real schemes."""
    from sweeps.cli._inspect import collapse

    raise typer.Exit(collapse(seeds, layers, variant or [], out, as_json))


@app.command()
def evaluate(
    runs: RunFolders,
    tasks: Annotated[str, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, or `paper`.")] = "",
    include_path: Annotated[str | None, typer.Option(metavar="DIR", help="A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="By default each task's own.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Examples per task.")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 8,
    run_code: Annotated[bool, typer.Option("--run-code", help="Let tasks execute what the model writes.")] = False,
    as_json: Json = False,
) -> None:
    """Bits per byte and downstream scores of finished runs."""
    from sweeps.cli._evaluate import evaluate

    names = [name.strip() for name in tasks.split(",") if name.strip()]
    options = {"num_fewshot": num_fewshot, "limit": limit, "confirm_run_unsafe_code": run_code}
    raise typer.Exit(evaluate(runs, names, include_path, batch, as_json, **options))


@app.command()
def generate(
    run: Annotated[str, typer.Argument(metavar="RUN_DIR", help="The folder of a finished run.")],
    prompt: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="By default empty. Repeatable.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among this many tokens.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    batch: Annotated[int, typer.Option(min=1, help="Prompts at a time.")] = 16,
    chunk: Annotated[int, typer.Option(min=1, help="Tokens of a prompt at a time.")] = 512,
    devices: Annotated[int, typer.Option(min=1, help="Split the weights and a prompt's history this often.")] = 1,
    as_json: Json = False,
) -> None:
    """Continue prompts with a finished run."""
    from sweeps.cli._generate import Sampling, generate

    sampling = Sampling(temperature, top_k, seed)
    raise typer.Exit(generate(run, prompt or [""], max_new_tokens, sampling, batch, chunk, devices, as_json))


@launch.command()
def slurm(
    study: Preset,
    out: Out,
    assignments: Assignments = None,
    nodes: Annotated[int, typer.Option(min=1, help="Per run.")] = 1,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="As in --sbatch=--time=60. Repeatable.")
    ] = None,
    dry_run: DryRun = False,
    follow_up: Annotated[bool, typer.Option("--follow-up", hidden=True)] = False,
) -> None:
    """Submit a job for each run that is missing, and one for the report."""
    from sweeps.cli._launch import Slurm, slurm

    raise typer.Exit(slurm(study, out, assignments or [], Slurm(nodes, sbatch or [], dry_run), follow_up))


@launch.command()
def tpu(
    study: Preset,
    out: Out,
    name: Annotated[str, typer.Option(help="Of the TPU VM.")],
    zone: Annotated[str, typer.Option(help="Of the TPU VM.")],
    project: Annotated[str | None, typer.Option(help="By default that of gcloud.")] = None,
    executable: Annotated[str, typer.Option(help="Where attnres is on the workers.")] = "attnres",
    assignments: Assignments = None,
    dry_run: DryRun = False,
) -> None:
    """Start the sweep on every worker of a Cloud TPU VM."""
    from sweeps.cli._launch import TpuVm, tpu

    raise typer.Exit(tpu(study, out, assignments or [], TpuVm(name, zone, project, executable, dry_run)))


@bench.command()
def mixing(
    assignments: Assignments = None,
    variant: Variants = None,
    sublayers: Annotated[list[int] | None, typer.Option(min=2, help="Measure at this depth. Repeatable.")] = None,
    repeats: Rounds = 9,
    target: Annotated[
        str | None, typer.Option(metavar="SLICE", help="Run nothing: estimate for one chip of a slice like v5e-4.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time the loss and gradient of block, full and block_stacked against prenorm."""
    from sweeps.cli._bench import estimate, mixing

    if target and sublayers:
        raise UserError("--target takes one depth. Give it as --set model.blocks=N.")
    if target:
        raise typer.Exit(estimate(assignments or [], variant or ["block"], target, as_json))
    variants = variant or ["block", "full", "block_stacked"]
    raise typer.Exit(mixing(assignments or [], variants, sublayers or [], repeats, as_json))


@bench.command()
def decode(
    assignments: Assignments = None,
    variant: Variants = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Instead of 1 and 16. Repeatable.")] = None,
    repeats: Rounds = 101,
    as_json: Json = False,
) -> None:
    """Time a decoded token of block, full and block_stacked against prenorm."""
    from sweeps.cli._bench import decode

    variants = variant or ["block", "full", "block_stacked"]
    raise typer.Exit(decode(assignments or [], variants, batch or [1, 16], repeats, as_json))


@bench.command("sweep")
def bench_sweep(
    study: Preset = "quickstart",
    assignments: Assignments = None,
    steps: Annotated[int, typer.Option(min=2, help="Of each run.")] = 10,
    repeats: Annotated[int, typer.Option(min=1, help="Sweeps with a warm compilation cache.")] = 3,
    as_json: Json = False,
) -> None:
    """Time what a sweep does around its training steps."""
    from sweeps.cli._bench_sweep import bench_sweep

    raise typer.Exit(bench_sweep(study, assignments or [], steps, repeats, as_json))


def main() -> None:
    spare_the_collector()
    try:
        app()
    except UserError as error:
        note(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        note(f"error: {error}")
        sys.exit(2 if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError) else 1)
