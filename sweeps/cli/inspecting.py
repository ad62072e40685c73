"""Working with trained models: `attnres evaluate`, `generate`, `import`, `export`, `inspect` and `collapse`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from attnres_jax.records.files import FORMAT
from sweeps.cli.arguments import Json, Out, RunFolders, Step, TrustPlugins, split_pairs
from sweeps.cli.output import print_json, print_table

if TYPE_CHECKING:
    from attnres_jax.diagnostics.collapse import CollapseMeasures
    from attnres_jax.diagnostics.inspection import RunInspection
    from experiments.rank_collapse import Variant

_INSPECTION_HEADER = ["run", "locality", "embedding's share", "rank of M", "worst drop", "final relative residual"]
_INSPECTION_KEY = """\
locality, embedding's share: the mean depth weight of the latest source, and of the embedding.
rank of M: the semiseparable rank of the mixing matrix, which is 1 for a single residual stream.
-: the scheme reports no depth weights, or it mixes channels and so has no mixing matrix.
worst drop: the largest rise in loss, in nats, when one sublayer's output is set to zero.
final relative residual: how far the head's input is from all tokens being one vector, which would give 0."""


def evaluate(
    sources: Annotated[
        list[str], typer.Argument(metavar="STUDY_DIR|RUN_DIR...", help="Folders of studies, or of finished runs.")
    ],
    corpus: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="Held-out text or a token store. Repeatable.")
    ] = None,
    tasks: Annotated[str, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, or `paper`.")] = "",
    include_path: Annotated[str | None, typer.Option(metavar="DIR", help="A folder of your own tasks.")] = None,
    num_fewshot: Annotated[
        int | None, typer.Option(min=0, help="The solved examples in each prompt. By default each task's own number.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score at most this many examples of each task.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="How many sequences are scored at a time.")] = 8,
    run_code: Annotated[bool, typer.Option("--run-code", help="Let tasks execute what the model writes.")] = False,
    trust_plugins: TrustPlugins = False,
    as_json: Json = False,
) -> None:
    """Score finished runs on further corpora, on downstream tasks, and by position in the context. Trains nothing."""
    from attnres_jax.inference import evaluation
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.parallel import runtime
    from attnres_jax.records.study import StudyManifest
    from sweeps.running.scoring import reported_folders
    from sweeps.running.sweep import write_conclusion

    names = [name.strip() for name in tasks.split(",") if name.strip()]
    named = split_pairs("--corpus", "NAME=PATH", corpus)
    corpora = {name: path if path == "stdlib" else str(locate(path)) for name, path in named}
    if len(corpora) < len(named):
        raise UserError("--corpus gives one name to two corpora.")
    folders = [locate(source) for source in sources]
    studies = [folder for folder in folders if (folder / StudyManifest.FILE).exists()]
    runs = [run for folder in folders for run in (reported_folders(folder) if folder in studies else [folder])]
    trained_runs = [TrainedRun.open(folder, trust_plugins=trust_plugins) for folder in dict.fromkeys(runs)]
    runtime.configure()
    found = evaluation.evaluate(
        trained_runs,
        names,
        corpora=corpora,
        task_folder=include_path,
        num_fewshot=num_fewshot,
        limit=limit,
        batch=batch,
        run_code=run_code,
    )
    conclusions = [write_conclusion(study) for study in studies]
    if as_json:
        print_json({"runs": {folder: {"format": FORMAT, **scores.to_json()} for folder, scores in found.runs.items()}})
        return
    for run in trained_runs:
        if run.folder in folders:
            scores = found.runs[str(run.folder)]
            by_position = {f"loss up to position {end}": loss for end, loss in scores.loss_by_position.items()}
            rows = [[name, f"{value:.4f}"] for name, value in (scores.by_name() | by_position).items()]
            corpus_name = " + ".join(Path(name).name for name in run.config.data.weights)
            print_table(f"{run.config.name}, validated on {corpus_name}", ["score", "value"], rows)
    for conclusion in conclusions:
        if conclusion.result is not None:
            print(conclusion.result.score_summary())
            note(f"Report: {conclusion.page}")


def generate(
    run: Annotated[str, typer.Argument(metavar="RUN_DIR", help="The folder of a finished run, or any with --step.")],
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A text to continue. By default it is empty. Repeatable.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add to each prompt.")] = 128,
    temperature: Annotated[float, typer.Option(help="The temperature of sampling. 0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample only among this many likeliest tokens.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of sampling.")] = 0,
    batch: Annotated[int, typer.Option(min=1, help="How many prompts are continued at a time.")] = 16,
    chunk: Annotated[int, typer.Option(min=1, help="How many tokens of a prompt are read at a time.")] = 512,
    devices: Annotated[
        int, typer.Option(min=1, help="Split the weights and a prompt's history over this many devices.")
    ] = 1,
    step: Step = None,
    trust_plugins: TrustPlugins = False,
    as_json: Json = False,
) -> None:
    """Continue prompts with a finished run."""
    from attnres_jax.inference.completion import Generations
    from attnres_jax.inference.generation import Sampling
    from attnres_jax.inference.loading import Model
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.parallel import runtime

    Sampling(temperature, top_k, seed)  # It refuses a bad combination before the weights are loaded.
    trained = TrainedRun.open(locate(run), devices, step=step, trust_plugins=trust_plugins)
    runtime.configure()
    generations = Model(trained).generate(
        prompt or [""],
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        batch=batch,
        chunk=chunk,
    )
    assert isinstance(generations, list)
    if as_json:
        print_json(Generations(generations=generations).to_json())
    else:
        print("\n---\n".join(generation.prompt + generation.text for generation in generations))


def import_(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A Hugging Face name or folder, or an export of ours.")
    ],
    out: Annotated[str, typer.Option(metavar="RUN_DIR", help="The run's folder, new or empty.")],
    context: Annotated[
        int | None, typer.Option(min=1, help="The longest sequence. By default the model's own, up to 2048.")
    ] = None,
    corpus: Annotated[
        str, typer.Option(metavar="PATH", help="The held-out text on which `evaluate` and `inspect` measure it.")
    ] = "stdlib",
    separator: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="The token between documents. By default the end of text.")
    ] = None,
) -> None:
    """Turn a Llama-style model into a run, with its tokenizer. It reads safetensors, and runs none of its code."""
    from attnres_jax.inference.importing import RUN_FILE, import_model
    from attnres_jax.parallel import runtime

    runtime.configure(cpu_devices=1)
    folder = locate(out)
    held_out = corpus if corpus == "stdlib" else str(locate(corpus))
    result = import_model(source, folder, context=context, corpus=held_out, separator=separator)
    print(f"{folder}: {result.variant}, {result.total_params:,} parameters. To train it on, see {folder / RUN_FILE}.")


def export(
    run: Annotated[str, typer.Argument(metavar="RUN_DIR", help="The folder of a finished run, or any with --step.")],
    out: Out,
    layout: Annotated[
        Literal["attnres", "hf"], typer.Option("--format", help="Our own layout, or what transformers loads.")
    ] = "attnres",
    step: Step = None,
    trust_plugins: TrustPlugins = False,
) -> None:
    """Write a run's weights as safetensors, with a config."""
    from attnres_jax.inference import export as exporting
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.parallel import runtime

    trained = TrainedRun.open(locate(run), step=step, trust_plugins=trust_plugins)
    runtime.configure()
    folder = locate(out)
    write = exporting.export if layout == "attnres" else exporting.export_for_transformers
    write(trained, folder)
    print(f"{trained.config.name}, step {trained.step}: {folder / exporting.WEIGHTS_FILE}")


def inspect(
    runs: RunFolders,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Write figures and JSON here. By default inspection/ in the first run."),
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="How many validation tokens the losses are measured on.")] = 16_384,
    as_json: Json = False,
    trust_plugins: TrustPlugins = False,
) -> None:
    """Depth weights, the mixing matrix, dropped sublayers and rank collapse, from finished runs."""
    from analysis.report.figures.inspection_plots import of_runs
    from analysis.report.report_folder import save_figures
    from attnres_jax.diagnostics.inspection import inspect_runs
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.parallel import runtime

    trained_runs = [TrainedRun.open(locate(source), trust_plugins=trust_plugins) for source in runs]
    folder = locate(out) if out else trained_runs[0].folder / "inspection"
    runtime.configure()
    inspection = inspect_runs(trained_runs, folder, tokens)
    save_figures(of_runs([found.to_json() for found in inspection.runs]), folder, inspection)

    if as_json:
        print_json(inspection.to_json())
    else:
        names = [run.config.name for run in trained_runs]
        rows = [_inspection_row(name, found) for name, found in zip(names, inspection.runs, strict=True)]
        print_table("Inspection", _INSPECTION_HEADER, rows)
        note(_INSPECTION_KEY)
    note(f"Figures and JSON: {folder}")


def collapse(
    seeds: Annotated[
        int, typer.Option(min=1, max=500, help="How many random networks of each kind are measured.")
    ] = 20,
    layers: Annotated[int, typer.Option(min=1, max=48, help="The layers of each network.")] = 12,
    variant: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Measure this scheme, in place of the usual ones. Repeatable."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write figures and JSON here.")] = None,
    as_json: Json = False,
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Measure this file's schemes too. Repeatable.")
    ] = None,
    run: Annotated[
        list[str] | None, typer.Option(metavar="RUN_DIR", help="Measure this run's scheme too. Repeatable.")
    ] = None,
    trust_plugins: TrustPlugins = False,
) -> None:
    """Run the rank-collapse experiment of Dong et al. on random networks, and on the real schemes."""
    from analysis.report.figures.inspection_plots import of_collapse
    from analysis.report.report_folder import save_figures
    from attnres_jax.parallel import runtime
    from experiments import rank_collapse

    variants = _variants(variant or list(rank_collapse.SCHEMES), plugin or [], run or [], trust_plugins)
    folder = locate(out) if out else None
    if folder is not None:
        rank_collapse.CollapseResult.claim(folder)
    runtime.configure()
    result = rank_collapse.run(seeds, layers, variants)
    if folder is not None:
        save_figures(of_collapse(result.to_json()), folder, result)

    if as_json:
        print_json(result.to_json())
        return
    title = f"After {layers} layers, median of {seeds} seeds"
    _print_final_measures(title, "mode", result.by_mode())
    _print_final_measures(title, "scheme, attention only", result.schemes)
    note("Add --out DIR for the figures." if folder is None else f"Figures and JSON: {folder}")


def _variants(names: list[str], plugins: list[Path], runs: list[str], trust_plugins: bool) -> dict[str, "Variant"]:
    """Returns the named schemes and those of the plugins at their defaults, and those of the runs as they were set."""
    from attnres_jax.contract.suite import schemes_of
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.residuals import registry
    from experiments.rank_collapse import Variant

    of_plugins = [name for plugin in plugins for name in schemes_of(plugin)]
    variants = {name: Variant.at_defaults(registry.find(name, plugins)) for name in [*names, *of_plugins]}
    for source in runs:
        config = TrainedRun.open(locate(source), trust_plugins=trust_plugins).config
        variants[config.name] = Variant(config.scheme_class, config.scheme_settings)
        plugins = [*plugins, *map(Path, config.active_plugins)]
    for plugin in plugins:
        if patches := registry.loaded(plugin).patches:
            raise UserError(f"{plugin} changes {patches[0].name}, and `collapse` measures schemes alone.")
    return variants


def _inspection_row(name: str, found: "RunInspection") -> list[str]:
    weights = found.depth_weights
    worst_rise = max(found.loss_without_sublayer) - found.loss
    initial_residual = found.collapse.initial.relative_residual[-1]
    trained_residual = found.collapse.trained.relative_residual[-1]
    return [
        name,
        "-" if weights is None else f"{weights.locality:.3f}",
        "-" if weights is None else f"{weights.embedding_share:.3f}",
        "-" if found.mixing is None else str(found.mixing.semiseparable_rank),
        f"{worst_rise:+.3f}",
        f"{initial_residual:.3f} at first, {trained_residual:.3f} trained",
    ]


def _print_final_measures(title: str, first_column: str, measures_by_name: dict[str, "CollapseMeasures"]) -> None:
    rows = []
    for name, measures in measures_by_name.items():
        finals = [measures.relative_residual[-1], measures.mean_cosine[-1], measures.singular_ratio[-1]]
        rows.append([name, *(f"{final:.3g}" for final in finals)])
    print_table(title, [first_column, "relative_residual", "mean_cosine", "singular_ratio"], rows)
