import json
import math
import os
from types import SimpleNamespace

import numpy as np
import pytest

import analysis
from attnres_jax.data.tokenizers import ByteTokenizer
from attnres_jax.inference.scoring import Predictor
from attnres_jax.inference.trained import TrainedRun
from tests.support import oracle
from tests.support.helpers import attnres, read_json, write_yaml

pytestmark = pytest.mark.slow
CHOICES = [
    {"text": "the qui", "choices": ["ck", "zz", "\u00e9!"], "label": 0},
    {"text": "over the ", "choices": ["qq", "la"], "label": 1},
]


class Direct:
    """Token by token, on the float64 oracle."""

    def __init__(self, folder):
        self.run = TrainedRun.open(folder)
        self.weights = {path: np.float64(weight) for path, weight in self.run.weights.items()}
        self.config = self.run.config.model_copy(update={"residual": {"sublayers_per_block": 2}})

    def next_scores(self, seen):
        return oracle.log_softmax(oracle.logits(self.weights, np.array([seen]), self.config)[0, -1])

    def log_likelihood(self, prompt, continuation):
        return sum(self.next_scores([*prompt, *continuation[:i]])[token] for i, token in enumerate(continuation))

    def greedy(self, prompt, count):
        seen = [256, *prompt.encode()]
        for _ in range(count):
            seen.append(int(self.next_scores(seen[-16:]).argmax()))
        return bytes(seen[-count:]).decode()

    def harness_model(self):
        from attnres_jax.inference.harness import HarnessModel

        return HarnessModel(Predictor(self.run.program, self.run.weights, 257, batch=3), ByteTokenizer())


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def test_the_adapter_equals_a_direct_computation(sample_run):
    direct = Direct(sample_run)
    model, long, best = (
        direct.harness_model(),
        "the quick brown fox jumps over the lazy dog",
        direct.greedy("the qu", 3),
    )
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
    assert "write exact_match" in analysis.fit(sample_run.parent.parent).save(tmp_path / "report").read_text()


def test_the_harness_knows_the_papers_benchmarks():
    from attnres_jax.inference.harness import Harness

    assert len(Harness(["paper"], None).tasks) == 14
