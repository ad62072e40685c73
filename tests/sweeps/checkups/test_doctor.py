import json

import jax.numpy as jnp
import pytest

from attnres_jax.layers.kernels import experts
from attnres_jax.parallel import runtime
from sweeps.checkups import doctor
from tests.support.helpers import attnres


@pytest.mark.slow
def test_a_cpu_is_healthy_and_the_folder_is_left_as_it_was(tmp_path):
    diagnosis = json.loads(attnres("doctor", "--json", "--cpu-devices=2", "--out", tmp_path).stdout)
    statuses = {check["name"]: check["status"] for check in diagnosis["checks"]}
    assert diagnosis["ok"] and len(statuses) == 12
    assert all((status == "skipped") == name.startswith("attention") for name, status in statuses.items())
    assert "2 device(s)" in diagnosis["checks"][-3]["detail"] and diagnosis["checks"][-1]["values"]["utilisation"] > 0
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_form_fails(monkeypatch):
    [make_pair] = [make_pair for name, _, make_pair in doctor._fast_forms() if name == "experts"]
    monkeypatch.setitem(experts.FORMS, "tiled", lambda rows, shares, loads, weights: jnp.nan * rows)
    assert doctor._compare("tiled", make_pair)["status"] == "failed"


def test_an_accelerator_that_jax_does_not_use_is_a_failure_with_a_remedy(monkeypatch):
    monkeypatch.setattr(runtime, "will_run_on_cpu", lambda: False)
    checks = doctor.examine()
    versions, devices = next(checks), next(checks)
    assert (versions.status, versions.remedy) == ("ok", None)
    assert devices.status == "failed" and "`cuda`" in devices.remedy


def test_a_jax_that_is_too_new_and_one_that_cannot_start_are_both_named(monkeypatch):
    def refuse():
        raise RuntimeError("Unable to initialize backend 'tpu': already in use")

    monkeypatch.setattr(doctor.importlib.metadata, "version", lambda name: "99.0")
    monkeypatch.setattr(doctor.jax, "devices", refuse)
    versions, devices = doctor.examine()
    assert versions.status == devices.status == "failed" and versions.remedy and devices.remedy
    assert "but it needs" in versions.detail and "already in use" in devices.detail
