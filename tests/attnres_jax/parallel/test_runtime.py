import os

import jax
import pytest
from absl import logging as absl_logging

from attnres_jax.parallel import hosts, runtime
from attnres_jax.training import verification


@pytest.fixture
def settings(monkeypatch):
    """What `configure` sets in JAX. Nothing reaches JAX itself, and no group is joined."""
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(hosts, "join", lambda: None)
    monkeypatch.setattr(runtime, "_keep_freed_memory", lambda: None)
    return settings


def test_an_error_that_a_library_logs_is_shown_unless_orbax_also_raises_it(settings, caplog):
    runtime.configure()
    verification.hide_echoes()
    source = "log.error(name + ' plain')\nlog.error(name + ' traceback', exc_info=ValueError())"
    for name in ("grain", "orbax"):
        exec(compile(source, f"/packages/{name}/module.py", "exec"), {"log": absl_logging, "name": name})
    assert caplog.messages == ["grain plain", "grain traceback", "orbax plain"]


def test_telemetry_is_off_although_importing_jax_has_switched_it_on(settings, monkeypatch):
    monkeypatch.setenv("ENABLE_RUNTIME_UPTIME_TELEMETRY", "1")
    runtime.configure()
    assert os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] == "0"


@pytest.mark.parametrize(
    ("backend", "coordinator", "named_folder", "has_cache"),
    [
        ("gpu", "127.0.0.1:1", "", False),
        ("gpu", "127.0.0.1:1", "/shared/cache", True),
        ("gpu", "", "", True),
        ("tpu", "127.0.0.1:1", "", True),
        ("cpu", "127.0.0.1:1", "/shared/cache", False),
    ],
)
def test_gpu_hosts_use_no_cache_that_only_one_of_them_would_have(
    settings, monkeypatch, backend, coordinator, named_folder, has_cache
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setenv(hosts.COORDINATOR, coordinator)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", named_folder)
    runtime.configure()
    assert settings.get("jax_enable_compilation_cache", True) == has_cache


def test_on_a_tpu_jax_finds_its_coordinator_at_a_port_that_pods_leave_open(settings, monkeypatch):
    from jax._src.clusters import ClusterEnv

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(runtime, "_TPU_FILES", (os.devnull,))
    runtime.configure()
    # With these, JAX's own detection has no need to ask for metadata.
    os.environ.update(MEGASCALE_COORDINATOR_ADDRESS="127.0.0.1", TPU_WORKER_HOSTNAMES="127.0.0.1")
    address, *_ = ClusterEnv.auto_detect_unset_distributed_params(None, 1, 0, [0], "gketpu", 5)
    assert address == "127.0.0.1:8476"
