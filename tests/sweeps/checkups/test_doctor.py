import json

import jax.numpy as jnp
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.layers.kernels import experts
from attnres_jax.parallel import runtime
from sweeps.checkups import cluster, doctor
from tests.support import bucket
from tests.support.helpers import SAMPLES, attnres, read_json


@pytest.mark.slow
def test_a_cpu_is_healthy_and_the_folder_is_left_as_it_was(tmp_path):
    diagnosis = json.loads(attnres("doctor", "--json", "--cpu-devices=2", "--out", tmp_path, "--study=smoke").stdout)
    checks = {check["name"]: check for check in diagnosis["checks"]}
    assert diagnosis["ok"] and len(checks) == 15
    assert all((one["status"] == "skipped") == name.startswith(("attention", "shares")) for name, one in checks.items())
    assert "2 device(s)" in checks["collective"]["detail"] and checks["short run"]["values"]["utilisation"] > 0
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


def test_a_store_that_lets_two_create_one_lease_fails(storage, monkeypatch):
    assert doctor._lease(locate("gs://study/out"))["status"] == "ok"
    monkeypatch.setattr(bucket._Handler, "unmet_condition", lambda *_: None)
    assert doctor._lease(locate("gs://study/out"))["status"] == "failed"
    assert storage.buckets["study"] == {}


def test_the_corpus_is_read_as_the_study_names_it():
    assert (
        cluster.check_corpus("smoke", [f"data.corpus={SAMPLES / 'store'}"])["values"]["tokens"]
        == (read_json(SAMPLES / "store/store.json")["tokens"]["train"])
    )
    with pytest.raises(UserError, match="nowhere"):
        cluster.check_corpus("smoke", ["data.corpus=/nowhere"])
