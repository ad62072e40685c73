"""From prompts to texts with a finished run, and `attnres generate`. The sample run has a context of 16."""

import json

import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.inference import completion
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import runtime
from sweeps.cli import app
from tests.attnres_jax.inference.direct import AlphabetGenerator, Direct


@pytest.fixture
def generate_command(sample_run, monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change this whole process.
    return lambda *options: CliRunner().invoke(app, ["generate", str(sample_run), *options], catch_exceptions=False)


def test_the_command_continues_prompts_greedily_up_to_the_context(sample_run, generate_command):
    counts = {"the qu": 6, "": 6, "fifteen letters": 1}
    done = generate_command(*(f"--prompt={prompt}" for prompt in counts), "--max-new-tokens=6", "--batch=2", "--json")
    direct = Direct(sample_run)
    generations = json.loads(done.stdout)["generations"]
    assert [found["text"] for found in generations] == [direct.greedy(*case) for case in counts.items()]
    assert [found["stop"] for found in generations] == ["max_new_tokens", "max_new_tokens", "context"]
    assert "1 of 3 texts stopped" in done.stderr


@pytest.mark.parametrize("batch", [1, 3, 16])
def test_each_prompt_ends_for_its_own_reason_whatever_its_batch(sample_run, monkeypatch, capsys, batch):
    monkeypatch.setattr(completion, "Generator", AlphabetGenerator)
    monkeypatch.setattr(TrainedRun, "weights", {})
    cases = [
        ("." * 14 + "a", "b", "context"),
        ("x", "yz", "separator"),
        ("", "abcd", "max_new_tokens"),
        ("z", "", "separator"),
        ("." * 11 + "a", "bcde", "max_new_tokens"),  # The context is full at the same token.
        ("." * 12 + "a", "bcd", "context"),
        ("." * 11 + "w", "xyz", "separator"),  # It is the last token that either limit allows.
        ("v", "wxyz", "max_new_tokens"),
    ]
    prompts = [prompt for prompt, _, _ in cases]
    found = completion.generate(TrainedRun.open(sample_run), prompts, max_new_tokens=4, batch=batch)
    assert found.to_json()["generations"] == [
        {"prompt": prompt, "tokens": list(text.encode()), "stop": stop, "text": text} for prompt, text, stop in cases
    ]
    assert "2 of 8 texts stopped at the end of the context, 16 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--prompt=sixteen letters!", "context of 16"),
        ("--temperature=nan", "0 or more"),
        ("--top-k=3", "--temperature"),
    ],
)
def test_the_command_refuses(generate_command, option, message):
    with pytest.raises(UserError, match=message):
        generate_command(option)
