"""The checks of the contract, on schemes with one planted fault each and on sound ones."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.contract import check_scheme, quick_check, suite
from attnres_jax.parallel import runtime
from attnres_jax.residuals.registry import BUILT_IN
from sweeps.cli import app
from tests.support.helpers import ROOT, make_config
from tests.support.marks import slow_except
from tests.support.schemes import config_of

PLANTED = Path(__file__).with_name("planted.py")

# For each scheme: the check that must find its fault, the severity, the member, and words of the cause and the remedy.
FAULTS = {
    "NextToken": ("time", "failure", "read", "later tokens.*each token on its own"),
    "FaintPooling": ("time", "failure", "write", "later tokens"),
    "LeakInSeal": ("time", "failure", "seal", "later tokens"),
    "LeakInLateTraining": ("time", "failure", "write", "later tokens"),
    "LeakIntoKeys": ("time", "failure", "read", "later tokens"),
    "OtherRows": ("batch", "failure", "read", "other rows.*each token on its own"),
    "PreviousToken": ("decoding", "failure", "read", "one token at a time.*Use neither"),
    "ByPosition": ("decoding", "failure", "read", "position"),
    "Raises": ("shapes", "failure", "read", "AttributeError.*'norm'.*Mend"),
    "MisspeltRole": ("shapes", "failure", "__init__", "unknown role 'vectr'.*scalar"),
    "NoMemo": ("shapes", "failure", "read", "pair.*return x, None"),
    "HalfWidth": ("shapes", "failure", "read", r"\[2, 6, 4\].*\[2, 6, 8\]"),
    "ReadsUnsealed": ("shapes", "failure", "reads", "entry 0 of a history that has 0.*seals"),
    "Promotes": ("shapes", "failure", "write", r"bfloat16\[2, 6, 8\] into float32.*astype"),
    "GrowingCarry": ("shapes", "failure", "write", "final form in start"),
    "WeightsWithoutTokens": ("shapes", "failure", "report_weights", r"\[sources, batch, time\]"),
    "UnnamedState": ("attributes", "warning", "start", "hidden_rms.*Define report_state"),
    "Undeclared": ("attributes", "warning", "__init__", "'w'.*not declared, so it never learns.*declare"),
    "WritesItsState": ("attributes", "failure", "read", "'mean'.*lost.*after_update"),
    "CheapOnPaper": ("flops", "failure", "mixing_flops", "declares 131,072.*two for each multiply-add"),
    "Rounded": ("gradients", "failure", "__init__", "'switch' gets no gradient.*delete it"),
    "DropsAnOutput": ("gradients", "failure", "write", "sublayer 0.*stop_gradient"),
    "RootOfZero": ("gradients", "failure", "read", "initial parameters.*not finite.*eps"),
    "CancelsInBfloat16": ("bfloat16", "failure", "write", "not finite.*float32"),
    "MemoOnSelf": ("remat", "failure", "read", "only in the memo"),
    "RandomFromNumPy": ("remat", "failure", "read", "differs.*parameters alone"),
    "LossOfTheBatch": ("pipeline", "warning", "read", "not a mean over the rows.*for each token"),
}
_CHEAP = [name for name, (check, *_) in FAULTS.items() if check in ("shapes", "attributes", "flops")]


def planted(name, *layers):
    return make_config({"variant": name, "plugins": [str(PLANTED)], "model.blocks": 1}, *layers)


def marked_line(name):
    """Returns the number of the first marked line from that class on."""
    source = PLANTED.read_text()
    return source.count("\n", 0, source.index("# Here", source.index(f"class {name}("))) + 1


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda **_: None)  # It would change JAX for the later tests.
    return lambda *arguments: CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("name", slow_except([*_CHEAP, "OtherRows", "Rounded"], FAULTS))
def test_a_planted_fault_is_found_with_its_member_line_and_remedy(name):
    check, severity, member, words = FAULTS[name]
    report = check_scheme(planted(name), checks=[check])
    (finding,) = report.findings[check]
    assert [*report.failures, *report.warnings] == [finding]
    assert finding.severity == severity
    assert finding.place.to_json() == {"member": member, "file": str(PLANTED), "line": marked_line(name)}
    assert re.search(words, finding.message)


@pytest.mark.slow
def test_an_unusual_but_sound_scheme_has_no_finding():
    report = check_scheme(planted("Unusual"))
    assert report.findings == {name: [] for name in suite.CHECKS}


@pytest.mark.parametrize("name", slow_except(["prenorm"], BUILT_IN))
def test_a_built_in_scheme_keeps_what_tracing_can_show(name):
    report = check_scheme(config_of(name, {"model.blocks": 1}), checks=["attributes", "flops"])
    assert report.findings == {"shapes": [], "attributes": [], "flops": []}


@pytest.mark.slow
def test_a_built_in_scheme_keeps_the_whole_contract():
    report = check_scheme(config_of("block", {"model.blocks": 2}))
    assert not report.failures and not report.skipped


def test_the_quick_check_takes_the_runs_own_settings():
    assert quick_check(planted("LeaksIfAsked")) == []
    with pytest.raises(UserError, match=f"planted.py:{marked_line('LeaksIfAsked')}, in read: It reads later tokens"):
        quick_check(planted("LeaksIfAsked", {"residual.ahead": 1}))


@pytest.mark.parametrize("name", slow_except(["Raises"], ["Raises", "OtherRows", "HalfWidth", "WritesItsState"]))
def test_the_quick_check_refuses(name):
    with pytest.raises(UserError, match=f"'{name}' cannot be trained. .*planted.py:{marked_line(name)}, in read"):
        quick_check(planted(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Undeclared", "PreviousToken", "Promotes", "GrowingCarry"])
def test_the_quick_check_only_warns_of_what_trains_rightly(name):
    (warning,) = quick_check(planted(name, {"model.dtype": "bfloat16"}))
    assert f"planted.py:{marked_line(name)}, in" in warning


@pytest.mark.slow
def test_the_quick_check_keeps_a_context_that_the_scheme_needs():
    assert quick_check(planted("NeedsItsSizes")) == []


@pytest.mark.slow
def test_the_quick_check_says_when_it_could_not_run_a_scheme():
    (warning,) = quick_check(planted("CannotRunHere"))
    assert "could not be tested for leaks" in warning


@pytest.mark.slow
def test_a_loss_of_the_whole_batch_is_refused_only_if_the_batch_is_split():
    assert quick_check(planted("LossOfTheBatch")) == []
    with pytest.raises(UserError, match="not a mean over the rows"):
        quick_check(planted("LossOfTheBatch", {"train.accumulate": 2}))


def test_a_large_scheme_is_narrowed_and_keeps_its_depth():
    small = suite._Suite(planted("CheapOnPaper", {"model.width": 16_384, "model.blocks": 2})).small
    assert small.hidden_shape == (suite.BATCH, suite.CONTEXT, 2048)
    assert small.sublayers == 4


@pytest.mark.slow
def test_the_command_passes_the_example(check):
    done = check(ROOT / "examples/own_scheme.py", "--set=model.blocks=2")
    assert done.exit_code == 0
    assert done.stdout.count(" ok\n") == len(suite.CHECKS)
    assert "embedding_skip keeps the contract." in done.stdout


def test_the_command_fails_and_says_what_it_could_not_run(check):
    done = check(PLANTED, "--variant=Raises")
    assert done.exit_code == 1
    assert f"planted.py:{marked_line('Raises')}, in read: AttributeError" in done.stdout
    assert done.stdout.count("not run") == len(suite.CHECKS) - 1
    found = json.loads(check(PLANTED, "--variant=Raises", "--json").stdout)
    assert found["passed"] is False
    assert found["schemes"][0]["findings"]["shapes"][0]["place"]["line"] == marked_line("Raises")


def test_the_command_refuses_what_it_cannot_check(check, tmp_path):
    (tmp_path / "empty.py").write_text("")
    cases = {
        "registers no scheme": [tmp_path / "empty.py"],
        "not a Python file": [tmp_path / "missing.py"],
        "Did you mean 'block'": ["blok"],
        "no scheme 'Plane' to check": [PLANTED, "--variant=Plane"],
        "unknown key 'residual.ahead'.*--variant": [PLANTED, "--set=residual.ahead=1"],
    }
    for words, arguments in cases.items():
        with pytest.raises(UserError, match=words):
            check(*arguments)
