import fcntl
import gc
import os
import shutil
import tempfile
import threading
from pathlib import Path

# Before JAX loads, and for every child process: no accelerator, and no look-ups of cloud metadata.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", ENABLE_RUNTIME_UPTIME_TELEMETRY="0")
# The programs here are tiny, and compiling them takes longer than running them.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# Two test processes with two BLAS threads each would spend their time waiting for each other.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_DATASETS_OFFLINE="1")
# The clients of Cloud Storage look for no credentials, and make no calls beside those that a stand-in can answer.
os.environ.update(FSSPEC_GS_TOKEN="anon", FSSPEC_GCS_TOKEN="anon", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
# Without cached bytecode, each of the many child processes would compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The processes of xdist inherit this folder, and so share the corpus and the code's fingerprints.
_cache = tempfile.TemporaryDirectory(prefix="attnres-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["ATTNRES_CACHE"] = _cache.name
# All test processes and their children share compiled programs, also from one run of the tests to the next.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "xla"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

# Importing and tracing make millions of objects that stay alive, which Python would scan again and again.
gc.set_threshold(200_000)

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

# Single tests of these files take minutes. If one began last, the other cores would idle until it ended.
LONGEST_FILES = ("test_slurm.py", "test_install.py", "test_soak.py", "test_notebooks.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Gives a function that returns the folder `name`, which `fill` has filled once for all test processes.

    A test that would change such a folder copies it first.
    """
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def get(name, fill):
        folder, done = root / name, root / f"{name}.done"
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return get


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def toy_sublayers(monkeypatch):
    """Gives the dense backbone stand-ins that compile much faster, for tests of what joins its sublayers."""
    from attnres_jax.layers.attention import Attention
    from attnres_jax.layers.mlp import SwiGLU
    from tests.support.schemes import toy_branch

    monkeypatch.setattr(Attention, "__call__", lambda self, x: (self.query(toy_branch(0, x)[0]), {}))
    monkeypatch.setattr(SwiGLU, "__call__", lambda self, x: toy_branch(1, x))


@pytest.fixture
def storage(monkeypatch):
    """A stand-in for Cloud Storage with the bucket `study`, to which every `gs://` URL leads."""
    import gcsfs

    from attnres_jax.base import buckets
    from tests.support.bucket import Storage, client_environment

    with Storage() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in client_environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        gcsfs.GCSFileSystem.clear_instance_cache()
        buckets._list_one.cache_clear()
        yield server
        server.shutdown()


@pytest.fixture
def sample_study(tmp_path, monkeypatch):
    """A copy of the stored study. Its runs name their corpus relative to the working directory."""
    from tests.support.helpers import SAMPLES

    shutil.copytree(SAMPLES, tmp_path / "sample")
    monkeypatch.chdir(tmp_path / "sample")
    return tmp_path / "sample/study"


@pytest.fixture
def sample_run(sample_study):
    (run,) = sample_study.glob("runs/long-block-*")
    return run
