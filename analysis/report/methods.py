"""The methods paragraph, and the words that a report uses.

The paragraph is written from the records of the runs that were used. What a source does not say is left out.
"""

import math
from collections.abc import Mapping

import pandas as pd

from analysis.compare.comparison import Comparison
from analysis.compare.findings import Findings
from analysis.compare.horizons import Lengths
from analysis.compare.multiplier import Multiplier
from analysis.compare.pairs import Pairing
from analysis.fits import chinchilla, huber
from analysis.fits.forms import Form, Law
from analysis.report.labels import DisplayNames
from analysis.report.views import counted, in_words, setting_in_words
from analysis.sources.names import count_label, listing
from analysis.sources.run_table import BLANK
from analysis.sources.selection import Selection

_MOST_NAMED = 25
# Each phrase is used if the runs record its column.
_MODEL = {
    "blocks": "{} transformer blocks",
    "width": "a width of {}",
    "heads": "{} heads",
}
# Each phrase is used if a run sets its key of `model`.
_CHANGES_OF_BACKBONE = {
    "mixers": "the token mixers {}",
    "feed_forwards": "the feed-forward layers {}",
    "sliding_window": "a window of {} tokens",
    "qk_norm": "QK-norm",
    "attention_gate": "gated attention",
    "tie_embeddings": "tied embeddings",
}
_UNSET = (BLANK, "null", "false", "default")
_DATA = {
    "corpus_name": "the corpus {}",
    "tokenizer_name": "the tokenizer {}",
    "data.context": "a context of {} tokens",
    "train.batch": "batches of {} sequences",
}
_OPTIMISER = {
    "optimizer.name": "the optimizer {}",
    "lr": "a peak learning rate of {}",
    "schedule": "a {} schedule",
    "warmup": "a warm-up share of {}",
    "optimizer.weight_decay": "a weight decay of {}",
}
_PROTOCOLS = {
    "equal": "The variants were tuned on one grid of rates, with seeds that are not reported.",
    "baseline": "Only the baseline was tuned, on seeds that are not reported, and the others took its choice.",
}
_CONVENTIONS = {
    "full count": "The FLOPs of all matrix products in training: the weights', the attention scores', the output "
    "head's and the residual scheme's own mixing. It is 2 for a multiply-add, and 3 times the forward pass.",
    "6ND": "FLOPs counted as 6 x parameters x tokens, which leaves out attention scores and mixing over depth.",
    "as in the table": "The FLOPs are the source's own, however its authors counted them.",
}
_BY_LEAST_SQUARES = "by least squares in logs to the mean loss of each size"
_HOW_FITTED = {
    Form.POWER: _BY_LEAST_SQUARES,
    Form.FLOOR: _BY_LEAST_SQUARES,
    Form.ISOFLOP: "by least squares in logs to the minima of a parabola in log tokens at each budget",
    Form.CHINCHILLA: (
        f"by minimising the sum of Huber losses (delta {huber.DELTA:g}) of the errors in log loss, with intervals "
        f"from {chinchilla.RESAMPLES:,} bootstrap resamples that keep a size's seeds and a run's checkpoints together"
    ),
}
_ON_DEPTHS = (
    "The depth from which a variant helps is found by testing from the deepest shape until a gap is not significant. "
    "A variant beats the baseline's best shape only if it beats every shape of the baseline, on paired seeds and "
    "corrected for the number of variants and shapes."
)


def methods(findings: Findings, names: DisplayNames) -> str:
    """Returns a paragraph that says what was trained and how it was fitted."""
    selection = findings.selection
    sentences = [
        _on_runs(findings, names),
        _on_scale(selection.all_runs, findings.source.is_ours),
        _on_horizons(selection),
        _from_records(selection, "The models have {}.", _MODEL),
        _on_backbone(selection),
        _from_records(selection, "They were trained with {}.", _DATA),
        _on_held_out(selection.runs),
        _from_records(selection, "Training used {}.", _OPTIMISER),
        _on_tuning(findings),
        _on_effort(findings),
        _on_edges(selection.runs, names),
        *_on_untuned_rates(selection.runs, names),
        _from_records(selection, "The runs used {}.", {"device": "the device {}"}),
        _on_loss(findings),
        _on_analysis(findings),
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def terms(findings: Findings) -> dict[str, str]:
    """Returns a definition for each term of art that the report of these findings uses."""
    defined = {}
    if findings.comparisons:
        defined["pair"] = "A run of a variant and the baseline's run of the same size and seed."
        defined["gap"] = "A variant's loss minus the baseline's at one size. Below zero is better."
        defined["inconclusive"] = "The data cannot tell which is better. It does not say that they are equal."
    if findings.multipliers:
        defined["compute multiplier"] = (
            "The compute that the baseline needs to reach a variant's loss, over the variant's own. Above 1 is "
            "better. The pooled one is the geometric mean over the sizes."
        )
    if any(comparison.seconds for comparison in findings.comparisons.values()):
        defined["wall-clock"] = (
            "The multiplier with device-seconds of steady training in place of FLOPs. It is given only for runs on "
            "like hardware, with the same compiler settings, and under like load."
        )
    if findings.selection.has_compute and findings.selection.convention in _CONVENTIONS:
        defined[findings.selection.convention] = _CONVENTIONS[findings.selection.convention]
    if findings.fits:
        defined["held-out error"] = "The largest size's loss as predicted from the others, minus its measured loss."
        defined["PFLOP/s-day"] = "8.64e19 FLOPs."
    if findings.selection.horizons:
        defined["trunk"] = "One size, variant and seed, trained at a constant learning rate."
        defined["branch"] = "A cooldown that starts from a trunk. Its length in tokens per parameter is its horizon."
    if findings.alternatives:
        defined["tie"] = (
            "A trial that lost to the chosen values by less than the standard deviation of its loss between seeds, "
            "as the reported runs show it. With one seed that is not known."
        )
    if not findings.dynamics.empty:
        defined["sublayer"] = "One attention or one MLP. A transformer block has two."
    return defined


def _on_runs(findings: Findings, names: DisplayNames) -> str:
    runs = findings.selection.runs
    sentence = f"The analysis uses {counted(runs.run.nunique(), 'trunk' if findings.selection.horizons else 'run')}"
    if len(findings.variants) > 1:
        variants = [names[variant] for variant in findings.variants]
        sentence += f" of {in_words(variants) if len(variants) <= _MOST_NAMED else counted(len(variants), 'variant')}"
    sentence += f" at {counted(runs['size'].nunique(), 'size')}"
    if seeds := findings.selection.values_of("seed"):
        sentence += f", with the {'seed' if len(seeds) == 1 else 'seeds'} {listing(seeds)}"
    if len(findings.selection.lost):
        sentence += f"; {len(findings.selection.lost)} more gave no usable loss"
    return f"{sentence}."


def _on_scale(runs: pd.DataFrame, is_ours: bool) -> str:
    spans = []
    for column, unit in (
        ("params", "activated parameters beside the embeddings" if is_ours else "parameters"),
        ("tokens", "training tokens"),
    ):
        if column in runs and runs[column].notna().any():
            spans.append(f"{_span(_rounded(runs[column].min()), _rounded(runs[column].max()))} {unit}")
    return f"They have {in_words(spans)}." if spans else ""


def _on_backbone(selection: Selection) -> str:
    def values(key: str) -> list[str]:
        return [value for value in selection.values_of(f"model.{key}") if value not in _UNSET]

    parts = [phrase.format(_describe(values(key))) for key, phrase in _CHANGES_OF_BACKBONE.items() if values(key)]
    if not values("backbone"):
        return ""
    backbone = f"The backbone is {_describe(values('backbone'))}"
    return f"{backbone}, but with {in_words(parts)} in some or all runs." if parts else f"{backbone}."


def _on_held_out(runs: pd.DataFrame) -> str:
    columns = runs.reindex(columns=["held_out_tokens", "held_out_share"])
    held_out = columns.apply(pd.to_numeric, errors="coerce").dropna()
    if held_out.empty:
        return ""
    tokens = _span(f"{held_out.held_out_tokens.min():,.0f}", f"{held_out.held_out_tokens.max():,.0f}")
    share = _span(f"{100 * held_out.held_out_share.min():.2g}%", f"{100 * held_out.held_out_share.max():.2g}%")
    scored = pd.to_numeric(runs.reindex(columns=["data.eval_tokens"]).squeeze(axis=1), errors="coerce").max()
    if runs.get("corpus_name", pd.Series(dtype=str)).astype(str).str.contains(" + ", regex=False).any():
        return f"The loss is the weighted mean over the corpora, on up to {scored:,.0f} held-out tokens of each."
    sample = f" The loss is taken on about {scored:,.0f} of them." if scored < held_out.held_out_tokens.min() else ""
    return f"For validation, {tokens} tokens were held out, {share} of the corpus.{sample}"


def _on_horizons(selection: Selection) -> str:
    if not selection.horizons:
        return ""
    horizons = in_words([f"{horizon:g}" for horizon in selection.horizons])
    return f"Each trunk has cooldowns that end at {horizons} tokens per parameter."


def _on_tuning(findings: Findings) -> str:
    design = findings.source.design
    if design and design.tuning:
        protocol = _PROTOCOLS.get(design.tuning, f"Tuning followed the protocol {design.tuning}.")
        settings = [setting for setting in findings.selection.swept if setting != "lr"]
        if not settings:
            return protocol
        return f"{protocol} Beside the learning rate, trials chose {in_words(settings)}, one setting at a time."
    if findings.selection.swept:
        swept = [setting_in_words(setting) for setting in findings.selection.swept]
        return f"Trials chose the {in_words(swept)} of each variant and size."
    return ""


def _on_effort(findings: Findings) -> str:
    efforts = findings.tuning.efforts.values() if findings.tuning else []
    counts = [effort.trials for effort in efforts if effort.trials]
    if not counts:
        return ""
    return f"Each tuned variant had {_span(str(min(counts)), str(max(counts)))} trials."


def _on_edges(runs: pd.DataFrame, names: DisplayNames) -> str:
    choices = runs.reindex(columns=["variant", "lr_basis", "edges"])
    is_on_edge = choices.lr_basis.isin(["edge"]) | choices.edges.notna()
    variants = [names[variant] for variant in choices.variant[is_on_edge].unique()]
    return f"For {listing(variants)} a chosen value lies on the edge of its grid." if variants else ""


def _on_untuned_rates(runs: pd.DataFrame, names: DisplayNames) -> list[str]:
    if "lr_basis" not in runs:
        return []
    borrowers = [names[variant] for variant in runs.variant[runs.lr_basis == "borrowed"].unique()]
    extrapolated = runs["size"][runs.lr_basis == "fitted"].unique()
    sentences = []
    if borrowers:
        sentences.append(f"The learning rate of {listing(borrowers)} is another variant's.")
    if len(extrapolated):
        sentences.append(f"At {listing(extrapolated)} the learning rate follows from those of the tuned sizes.")
    return sentences


def _on_loss(findings: Findings) -> str:
    source = findings.source
    sentence = f"Losses are in {source.loss_unit}"
    if source.is_score:
        sentence = (
            f"A score takes the place of the loss, of which {'more' if source.higher_is_better else 'less'} is better"
        )
    if source.validation_set:
        sentence += f", on {source.validation_set}"
    if findings.selection.has_compute:
        flops = findings.selection.all_runs.flops
        span = _span(f"{flops.min():.2g}", f"{flops.max():.2g}")
        sentence += f", and a run's compute is {span} FLOPs ({findings.selection.convention})"
    return f"{sentence}."


def _on_analysis(findings: Findings) -> str:
    method = _describe_method(findings.law if findings.fits else None, findings.comparisons)
    if findings.scores.comparisons:
        labels = listing(dict.fromkeys(one.label for one in findings.scores.comparisons), _MOST_NAMED)
        method += f" The further scores are {labels}. Their verdicts are corrected for all of them and all variants."
    if findings.depths and findings.comparisons:
        return f"{method} {_ON_DEPTHS}"
    if findings.selection.horizon is None:
        return method
    return f"{method} {_describe_horizons(findings.selection.horizon, bool(findings.surfaces), findings.lengths)}"


def _describe_method(law: Law | None, comparisons: Mapping[str, Comparison]) -> str:
    """Returns a paragraph on the steps that were really taken. `law` is None if none was fitted."""
    sentences = []
    if law is not None:
        sentences.append(f"Each variant's law ({law.formula}) was fitted {_HOW_FITTED[law.form]}.")
    multipliers = {name: comparison.flops for name, comparison in comparisons.items() if comparison.flops}
    if multipliers:
        sentences += _describe_multipliers(multipliers)
    elif any(comparison.gaps.low.notna().any() for comparison in comparisons.values()):
        sentences.append("Losses are compared size by size, with Student's 95% intervals over the seeds.")
    if len(comparisons) > 1:
        sentences.append(f"Verdicts, but not intervals, are corrected for {len(comparisons)} variants (Bonferroni).")
    return " ".join(sentences)


def _describe_horizons(main: float, has_surfaces: bool, lengths: Mapping[str, Lengths]) -> str:
    sentences = [
        "The branches of a trunk are correlated, so each horizon is compared by itself, and the headline is that of "
        f"{main:g} tokens per parameter."
    ]
    if any(not math.isnan(one.trend.per_doubling.value) for one in lengths.values()):
        sentences.append("The trend over the horizons is pooled from one slope for each pair of trunks.")
    if has_surfaces:
        sentences.append(
            f"L(N, D) was fitted to all branches by minimising the sum of Huber losses (delta {huber.DELTA:g}) of the "
            "errors in log loss, with intervals from a jackknife that leaves out one size at a time."
        )
    return " ".join(sentences)


def _describe_multipliers(multipliers: Mapping[str, Multiplier]) -> list[str]:
    def scope(names: list[str]) -> str:
        return "" if len(names) == len(multipliers) else f" for {listing(names)}"

    on_a_grid = [name for name, multiplier in multipliers.items() if multiplier.grid]
    bent = [name for name, multiplier in multipliers.items() if multiplier.local_slope and name not in on_a_grid]
    straight = [name for name in multipliers if name not in (*on_a_grid, *bent)]
    unmatched = [name for name, multiplier in multipliers.items() if multiplier.method == Pairing.SIZES_DIFFER]
    matched = [name for name in multipliers if name not in unmatched]

    sentences = ["The multiplier is the baseline's compute for reaching a variant's loss, over the variant's compute."]
    if on_a_grid:
        sentences.append(
            f"It is read{scope(on_a_grid)} on a surface through the grid, along equal tokens per parameter."
        )
    if bent:
        sentences.append(f"It is read{scope(bent)} at each size's own slope, on a curve L = E + A C^-alpha.")
    if straight:
        sentences.append(f"It is read{scope(straight)} at the slope of one straight line in logs.")
    if matched:
        has_seeds = any(multipliers[name].seeds > 1 for name in matched)
        scatter = "the scatter between sizes"
        if has_seeds:
            scatter = "the scatter between sizes, within sizes or between seeds, whichever gives the widest"
        sentences.append(
            f"The value reported{scope(matched)} is the geometric mean over the sizes. Its 95% interval is Student's, "
            f"from {scatter}, and includes the slope's own error."
        )
    if unmatched:
        sentences.append(
            f"As the sizes{scope(unmatched)} are not the baseline's, one curve was fitted to both variants, "
            "and the 95% interval is Student's, from the scatter about it."
        )
    return sentences


def _from_records(selection: Selection, sentence: str, phrases: dict[str, str]) -> str:
    known = {column: selection.values_of(column) for column in phrases}
    filled = [phrases[column].format(_describe(values)) for column, values in known.items() if values]
    return sentence.format(in_words(filled)) if filled else ""


def _describe(values: list[str]) -> str:
    """Returns numbers as their range, and other values as alternatives."""
    numbers = pd.to_numeric(pd.Series(values), errors="coerce")
    if numbers.notna().all():
        return _span(f"{numbers.min():g}", f"{numbers.max():g}")
    return " or ".join(values) if len(values) <= 3 else listing(values, 3)


def _rounded(count: float) -> str:
    return count_label(float(f"{count:.3g}"))


def _span(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"
