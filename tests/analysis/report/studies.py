"""Invented studies with every kind of content that a report can show."""

import dataclasses
import itertools

import numpy as np
import pandas as pd

import analysis
from analysis.compare.trial_summary import summarise_trials
from analysis.report.figures.gallery import draw_figures
from analysis.report.figures.style import Look
from analysis.sources.run_table import Design
from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from tests.analysis import invented
from tests.support.helpers import ROOT
from tests.support.simulation import FLOPS

CASES = ROOT / "tests/analysis/cases"
CPU_STUDY = ROOT / "experiments/results/cpu"
AWKWARD_NAMES = ["<script>alert(1)</script>", r"$\nonsense{$", "=HYPERLINK(1)", "_hidden [red]"]
LONG_NAME = "full_attnres_with_input_dependent_queries_and_a_window_of_eight"
TWO = ["prenorm", "block"]
_OTHERS = [LONG_NAME, "gate_a", "gate_b", "no_key_norm", "sigmoid", "window_8", "heads_16", "static_mixing"]
TWENTY_ONE = [*list(BUILT_IN_SCHEMES)[:13], *_OTHERS]


def ladder(variants, sizes=5, seeds=3, gains=None):
    """Returns runs on the paper's curve. By default the multipliers are 1, 1.25, and then anything near those."""
    random = np.random.default_rng(0)
    gains = gains or [1, 1.25, *random.uniform(0.7, 1.4, len(variants))]
    rows = []
    for (variant, gain), size, seed in itertools.product(
        zip(variants, gains, strict=False), range(sizes), range(seeds)
    ):
        loss = 1.891 * (gain * FLOPS[size] / 8.64e19) ** -0.057 + 0.004 * random.normal()
        rows.append({"variant": variant, "size": f"s{size}", "seed": seed, "flops": FLOPS[size], "loss": loss})
    return pd.DataFrame(rows)


def fit(runs, folder, **options):
    runs.to_csv(folder / "runs.csv", index=False)
    return analysis.fit(folder / "runs.csv", **options)


def draw(result, name, **choices):
    """Draws one figure, where `Analysis.figures` would take the time for all."""
    findings = result._findings
    return draw_figures(findings, Look(findings.variants, **choices), [name])[name]


def as_study(result, report="scaling", **parts):
    """Returns the analysis of a table as that of a study which asks for `report` and has the other `parts`."""
    findings = result._findings
    design = Design(
        name="invented", description="", baseline="prenorm", report=report, budgets=(), allow_mismatch=(), tuning=None
    )
    source = dataclasses.replace(findings.source, design=design, **parts)
    selection = dataclasses.replace(findings.selection, trials=source.trials)
    tuning = summarise_trials(source, selection, findings.variants)
    return analysis.Analysis(dataclasses.replace(findings, source=source, selection=selection, tuning=tuning))


def scaling_study(variants, folder):
    """A ladder with training curves, dynamics and learning-rate trials."""
    result = fit(ladder(variants), folder)
    runs = result.runs.assign(number=lambda runs: runs.variant.map(variants.index))
    curves = runs.merge(pd.DataFrame({"step": np.arange(1, 41)}), how="cross")
    curves = curves.assign(tokens=curves.step * 1e9, loss=curves.loss + 3 / curves.step)
    dynamics = runs.merge(pd.DataFrame({"sublayer": np.arange(1, 25)}), how="cross")
    growth = dynamics.sublayer ** (1 / (1 + dynamics.number)) * dynamics.loss
    dynamics = dynamics.assign(
        hidden_rms=growth, output_rms=growth / 3, sublayer_grad_norm=0.01 / growth, depth_entropy=np.log(growth)
    )
    trials = runs[runs.seed == 0].merge(pd.DataFrame({"lr": 0.00125 * 2.0 ** np.arange(5)}), how="cross")
    trials = trials.assign(loss=trials.loss + 0.02 * np.log(trials.lr / 0.005) ** 2)
    trials.loc[(trials.lr == 0.02) & (trials.number == 1), ["status", "loss"]] = ["diverged", np.nan]
    return as_study(result, curves=curves, dynamics=dynamics, trials=trials)


def ablation_study(variants, folder):
    return as_study(fit(ladder(variants, sizes=1), folder), "ablation")


def block_size_study(variants, folder):
    result = as_study(fit(ladder(variants, sizes=1), folder), "block_size")
    runs = result._findings.selection.runs
    runs["sublayers_per_block"] = runs.variant.map(
        {name: 2 * index - 1 for index, name in enumerate(variants) if index}
    )
    return result


def grid_study(variants, folder):
    shapes = itertools.product(enumerate(variants), (15, 30, 45, 60, 75), (0.3, 0.4, 0.5, 0.6, 0.7))
    rows = [
        {
            "variant": variant,
            "size": f"d{width}_h{heads}",
            "flops": 6.5e19,
            "loss": 1.8 + 0.05 * np.log(width / (60 - index)) ** 2 + 0.1 * heads - 0.002 * index,
        }
        for (index, variant), width, heads in shapes
    ]
    return as_study(fit(pd.DataFrame(rows), folder), "grid")


def shapes(losses, number=0):
    """Returns a depth study's table, from the true loss by variant and depth. A seed has its noise at every shape."""
    random = np.random.default_rng(number)
    noise = 0.01 * random.normal(size=6)
    rows = []
    for variant, by_depth in losses.items():
        for (blocks, loss), seed in itertools.product(by_depth.items(), range(6)):
            row = {"variant": variant, "size": f"d{blocks}", "seed": seed, "blocks": blocks, "params": 1e5}
            # The order of the FLOPs is not that of the depths.
            row |= {"tokens": 1e6, "flops": 6e11 + 1e9 * abs(blocks - 9)}
            rows.append(row | {"loss": loss + noise[seed] + 0.004 * random.normal(), "status": "finished"})
    design = {"study.report": "depth", "study.baseline": "prenorm"}
    return pd.DataFrame(rows).assign(folder="", attnres_format=1, **design)


def depth_study(variants, folder):
    losses = {}
    for index, variant in enumerate(variants):
        losses[variant] = {2**power: 1.6 + 0.02 * (power - 2) ** 2 - 0.004 * index * power for power in range(1, 6)}
    return fit(shapes(losses), folder)


def scored_study(variants, folder):
    runs = ladder(variants, sizes=3, seeds=2)
    further = {"eval.code.bpb": runs.loss / 2, "eval.sums.acc": 1 / runs.loss, "eval.sums.fingerprint": "f"}
    further |= {"eval.sums.higher_is_better": "acc", "eval.sums.chance": 0.25, "eval.sums.questions": 100}
    further |= {f"loss_up_to_position.{end}": runs.loss + 1 / end for end in (1, 2, 4, 8, 16, 32, 64)}
    design = {"study.report": "scaling", "study.baseline": variants[0], "status": "finished"}
    return fit(runs.assign(**further, **design), folder)


def isoflop_study(variants, folder):
    rows = []
    for (index, variant), flops, ratio in itertools.product(
        enumerate(variants), (1e18, 1e19, 1e20, 1e21), range(-2, 3)
    ):
        params = (flops / 120) ** 0.5 * 2.0**ratio
        tokens = flops / 6 / params
        loss = (1.7 + 480 / params**0.35 + 2000 / tokens**0.37) * (1 - 0.001 * index)
        rows.append({"variant": variant, "params": params, "tokens": tokens, "loss": loss})
    return fit(pd.DataFrame(rows), folder, form="isoflop")


def branched_study(variants, folder):
    (folder / "branched").mkdir()
    return analysis.fit(invented.branched_study(folder / "branched", {10: 1.4, 40: 1.1}, variants, ("s", "m", "l")))


def tuned_study(variants, folder):
    (folder / "tuned").mkdir()
    return analysis.fit(invented.tuned_study(folder / "tuned", variants=variants))


STUDIES = [
    *(scaling_study, ablation_study, block_size_study, grid_study, depth_study, scored_study),
    *(isoflop_study, branched_study, tuned_study),
]


def collapse_measures(layers, rate):
    falling = np.exp(-rate * np.arange(layers + 1))
    return {
        "relative_residual": falling.tolist(),
        "mean_cosine": (1 - falling).tolist(),
        "singular_ratio": (falling / 2).tolist(),
        "exponent": [None, *np.linspace(1, 1 + rate, layers).tolist()],
    }


def inspections(variants, blocks=8):
    """Returns what `attnres inspect` would find. The second and third variants weigh their sources."""
    random = np.random.default_rng(0)
    sites = 2 * blocks + 1
    found = []
    for index, variant in enumerate(variants):
        weights = np.tril(random.uniform(size=(sites, sites)))
        weights /= weights.sum(axis=1, keepdims=True)
        depth_weights = {"pre_attention": weights[0:-1:2].tolist(), "pre_mlp": weights[1:-1:2].tolist()}
        found.append(
            {
                "variant": variant,
                "size": "8x64",
                "seed": 0,
                "loss": 2.0,
                "loss_without_sublayer": (2 + random.uniform(size=2 * blocks) / np.arange(1, sites)).tolist(),
                "hidden_rms": np.geomspace(0.5, 30 / (index + 1), 2 * blocks).tolist(),
                "median_hidden_rms": np.geomspace(0.4, 10 / (index + 1), 2 * blocks).tolist(),
                "depth_weights": depth_weights if index in (1, 2) else None,
                "mixing": {"matrix": weights.tolist(), "semiseparable_rank": index + 1},
                "collapse": {
                    "initial": collapse_measures(2 * blocks, 0.01 * (index + 1)),
                    "trained": collapse_measures(2 * blocks, 0.005 * (index + 1)),
                    "without_skips": None if index else collapse_measures(2 * blocks, 0.05),
                },
            }
        )
    return found


def collapse_experiment(schemes, layers=12):
    """Returns what `attnres collapse` would find."""
    random = np.random.default_rng(0)
    rates = {"san": 3, "mlp": 2.5, "norm": 2, "skip": 0.05, "full": 0.2}
    modes = {mode: collapse_measures(layers, rate) for mode, rate in rates.items()}
    names = [*schemes, "block, random queries"]
    return {
        **{key: {mode: modes[mode][key] for mode in modes} for key in modes["san"]},
        "cosine_maps": {mode: {str(at): random.uniform(-1, 1, (24, 24)) for at in (0, 2, 4, layers)} for mode in modes},
        "paths": {"relative_residual": modes["norm"]["relative_residual"], "norm": modes["full"]["singular_ratio"]},
        "schemes": {name: collapse_measures(layers, 0.02 * (index + 1)) for index, name in enumerate(names)},
    }
