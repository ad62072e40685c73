import json
import math
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import analysis
from attnres_jax.base.errors import UserError
from attnres_jax.data.tokenizers import ByteTokenizer
from attnres_jax.inference.scoring import Predictor
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.records.scores import Scores
from tests.attnres_jax.inference.direct import AlphabetGenerator, Direct
from tests.support.helpers import attnres, read_json, write_yaml

pytestmark = pytest.mark.slow
CHOICES = [
    {"text": "the qui", "choices": ["ck", "zz", "\u00e9!"], "label": 0},
    {"text": "over the ", "choices": ["qq", "la"], "label": 1},
]


def harness_model(run, batch=3):
    from attnres_jax.inference.lm_eval_adapter import HarnessModel

    return HarnessModel(Predictor(run.program, run.weights, 257, batch), ByteTokenizer())


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def test_the_adapter_equals_a_direct_computation(sample_run):
    direct = Direct(sample_run)
    model = harness_model(direct.run)
    long = "the quick brown fox jumps over the lazy dog"
    best = direct.greedy("the qu", 3)
    found = model.loglikelihood(requests(("the ", "fox"), ("", "a"), (long, "s!"), ("the qu", best)))
    assert [total for total, _ in found[:3]] == pytest.approx(
        [
            direct.log_likelihood([256, *b"the"], b" fox"),
            direct.log_likelihood([256], b"a"),
            direct.log_likelihood(long[-15:].encode(), b"s!"),
        ],
        abs=1e-4,
    )
    assert [is_greedy for _, is_greedy in found[2:]] == [False, True]

    text = [256, *long.encode()]  # Windows of 16, 16 and 11 tokens; the last has 6 more before it.
    rolling = sum(direct.log_likelihood(text[a:b], text[b:c]) for a, b, c in ((0, 1, 17), (16, 17, 33), (27, 33, 44)))
    assert model.loglikelihood_rolling(requests((long,), ("",))) == pytest.approx([rolling, 0], abs=1e-4)

    expected = [direct.greedy(prompt, 20) for prompt in ("the qu", long)]
    stop = expected[0][5:7]
    asked = requests(("the qu", {"until": [stop], "max_gen_toks": 20}), (long, {"until": [], "max_gen_toks": 20}))
    assert model.generate_until(asked) == [expected[0].partition(stop)[0], expected[1]]


def test_the_papers_mgsm_is_the_set_that_reasons_in_each_language():
    import lm_eval

    from attnres_jax.inference.lm_eval_adapter import PAPER_TASKS

    folder = Path(lm_eval.__file__).parent / "tasks/mgsm/native_cot"
    assert {task for task in PAPER_TASKS if "mgsm" in task} == {path.stem for path in folder.glob("*.yaml")}


def test_each_request_stops_by_its_own_rule(sample_run):
    cases = [
        ("a", {"until": "de"}, "bc"),
        ("a", {"until": ["x", "e", "cd"]}, "b"),
        ("a", {"until": ["d", "e"], "max_gen_toks": 1}, "b"),
        ("a", {"max_gen_toks": 0}, ""),
        ("a", {"max_new_tokens": 2}, "bc"),
        ("w", {"until": None}, "xyz"),
        ("a", {"until": [""], "do_sample": True, "temperature": 0}, "bcdefghijklmnopqrstuvwxyz"),
    ]
    model = harness_model(TrainedRun.open(sample_run))
    model.predictor.generator = AlphabetGenerator()
    asked = requests(*[(prompt, options) for prompt, options, _ in cases])
    assert model.generate_until(asked) == [text for _, _, text in cases]
    with pytest.raises(UserError, match="only greedy"):
        model.generate_until(requests(("a", {"do_sample": True})))


def test_the_real_harness_runs_local_tasks_offline(sample_run, tmp_path):
    direct, tasks = Direct(sample_run), tmp_path / "tasks"
    tasks.mkdir()
    answers = [{"text": "the qu", "answer": direct.greedy("the qu", 4)}, {"text": "brown", "answer": "never"}]
    choice = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
    }
    generation = {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["@"], "max_gen_toks": 4},
    }
    for name, rows, settings, metric in (
        ("pick", CHOICES, choice, "acc"),
        ("write", answers, generation, "exact_match"),
    ):
        (tasks / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tasks / f"{name}.jsonl")}},
            "test_split": "test",
        }
        metrics = {"metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]}
        write_yaml(tasks / f"{name}.yaml", {"task": name, "doc_to_text": "text"}, data, settings, metrics)
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    attnres("evaluate", sample_run, "--tasks=pick,write", f"--include-path={tasks}", env=offline)

    def is_right(row):
        prompt = row["text"].rstrip()
        rest = [(row["text"] + one)[len(prompt) :].encode() for one in row["choices"]]
        return np.argmax([direct.log_likelihood([256, *prompt.encode()], one) for one in rest]) == row["label"]

    scores = read_json(sample_run / "scores.json")
    assert scores["tasks"]["pick"]["metrics"]["acc"] == np.mean([is_right(row) for row in CHOICES])
    assert scores["tasks"]["write"]["metrics"]["exact_match"] == 0.5
    assert scores["bits_per_byte"] == pytest.approx(direct.run.result.val_loss / math.log(2))

    # "the qui" goes on with "ck", and "over the" with " la".
    nats = direct.log_likelihood([256, *b"the qui"], b"ck") + direct.log_likelihood([256, *b"over the"], b" la")
    assert scores["tasks"]["pick"]["metrics"]["bpb"] == pytest.approx(-nats / math.log(2) / 5, rel=1e-4)
    assert scores["tasks"]["pick"]["chance"] == pytest.approx((1 / 3 + 1 / 2) / 2)
    assert (
        scores["tasks"]["write"]["higher_is_better"] == ["exact_match"]
        and scores["tasks"]["write"]["metrics"]["bpb"] > 0
    )

    # A score is kept unless its questions have changed.
    kept = Scores.read(sample_run).tasks["write"].model_copy(update={"metrics": {"exact_match": 0.125}})
    Scores.add(sample_run, tasks={"write": kept})
    (tasks / "pick.jsonl").write_text(json.dumps(CHOICES[0]))
    printed = attnres("evaluate", sample_run, "--tasks=pick,write", f"--include-path={tasks}", env=offline).stdout
    assert (Scores.read(sample_run).tasks["write"], Scores.read(sample_run).tasks["pick"].questions) == (kept, 1)
    assert "pick bpb" in printed
    assert "write exact_match" in analysis.fit(sample_run.parent.parent).save(tmp_path / "report").read_text()


def test_the_harness_knows_the_papers_benchmarks():
    from attnres_jax.inference.lm_eval_adapter import TaskRunner

    assert len(TaskRunner(["paper"]).tasks) == 13 + 11  # MGSM has a task for each language.
