import os

import jax
import pytest

from attnres_jax.parallel import hosts, runtime


@pytest.fixture
def settings(monkeypatch):
    """What `configure` sets in JAX. Nothing reaches JAX itself, and no group is joined."""
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(hosts, "join", lambda: None)
    monkeypatch.setattr(runtime, "_keep_freed_memory", lambda: None)
    monkeypatch.setattr(runtime, "_hide_checkpoint_tracebacks", lambda: None)
    return settings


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
