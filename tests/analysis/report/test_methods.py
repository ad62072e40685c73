import dataclasses

import pandas as pd

import analysis
from analysis.report.methods import terms
from tests.analysis.report.studies import CASES
from tests.analysis.sources.support import change_run
from tests.support.helpers import ROOT


def test_the_methods_say_what_a_study_trained(sample_study):
    text = analysis.fit(sample_study).methods()
    expected = [
        "6 runs of PreNorm and Block AttnRes at 3 sizes",
        "the optimizer adamw",
        "a cosine schedule",
        "(full count)",
    ]
    assert [phrase for phrase in expected if phrase not in text] == []


def test_the_methods_say_how_much_was_held_out(sample_study):
    for run in (sample_study / "runs").iterdir():
        change_run(run, held_out_tokens=27_512, held_out_share=0.0512)
    assert "27,512 tokens were held out, 5.1% of the corpus" in analysis.fit(sample_study).methods()
    for run in (sample_study / "runs").iterdir():
        change_run(run, config={"data": {"eval_tokens": 2048}})
    assert "The loss is taken on about 2,048 of them." in analysis.fit(sample_study).methods()


def test_the_methods_describe_only_the_runs_that_were_used(cpu_study):
    assert "60 runs" in cpu_study.methods() and "with the seeds 0, 1, 2" in cpu_study.methods()
    fewer = analysis.fit(cpu_study._findings.source.source, where=["seed < 1", "params < 60000"]).methods()
    assert "with the seed 0." in fewer and "at 4 sizes" in fewer


def test_the_methods_claim_nothing_that_a_table_does_not_say():
    result = analysis.fit(CASES / "bpb.csv")
    assert "Losses are in bits per byte" in result.methods()
    assert [word for word in ("optimizer", "schedule", "tuned", "nats") if word in result.methods()] == []


def test_the_way_of_counting_flops_is_defined(cpu_study, paper):
    assert "attention scores" in terms(cpu_study._findings)["full count"]
    assert "6ND" in terms(paper._findings) and "full count" not in terms(paper._findings)


def test_the_methods_give_the_trials_and_name_a_choice_on_an_edge(cpu_study):
    (trials,) = set(pd.read_csv(ROOT / "experiments/results/cpu/tuning.csv").variant.value_counts())
    assert f"Each tuned variant had {trials} trials." in cpu_study.methods()
    assert "edge" not in cpu_study.methods()

    findings = cpu_study._findings
    runs = findings.selection.runs
    on_edge = runs.assign(lr_basis=runs.variant.map({"full": "edge"}))
    changed = dataclasses.replace(findings, selection=dataclasses.replace(findings.selection, runs=on_edge))
    assert "For Full AttnRes a chosen value lies on the edge" in analysis.Analysis(changed).methods()
