"""Which depth loop a scheme gets, and which back ends a machine refuses."""

import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import runtime
from attnres_jax.residuals.dispatch import make_loop
from attnres_jax.residuals.two_phase.loop import TwoPhaseLoop
from sweeps.cli import app
from tests.support.helpers import (
    make_config,
)
from tests.support.schemes import random_scheme


@pytest.mark.parametrize(
    ("residual", "is_two_phase"),
    [({"scheme": "full"}, True), ({"scheme": "block"}, True), ({"scheme": "full", "window": 2}, False), ({}, False)],
)
def test_only_plain_attnres_takes_two_phases(residual, is_two_phase):
    scheme = random_scheme(make_config({"residual": residual}))
    assert isinstance(make_loop(scheme, None, False, "auto"), TwoPhaseLoop) == is_two_phase
    assert not isinstance(make_loop(scheme, None, False, "direct"), TwoPhaseLoop)


def test_training_refuses_a_kernel_for_another_platform(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda *arguments: None)  # It would change JAX for the later tests.
    arguments = ["train", "tiny", f"--out={tmp_path}", "--set=model.depth_backend=pallas_tpu"]
    with pytest.raises(UserError, match="does not run on this machine's CPU"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
