"""Process-wide JAX settings for the command line. The library itself changes none."""

import ctypes
import logging
import os
import platform

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import cache_folder
from attnres_jax.parallel import hosts


def configure(cpu_devices: int | None = None) -> None:
    """Call before the first use of a device."""
    # Keeps libtpu from reporting uptime, and from asking a metadata server where there is no TPU.
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
    if not _has_tpu() and os.environ.get(hosts.COORDINATOR) != "auto":
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    # Orbax logs a traceback from each thread of a failed save, and then raises the error, which we report.
    logging.getLogger("absl").addFilter(lambda record: record.levelno != logging.ERROR)
    if cpu_devices is not None:
        if cpu_devices < 1:
            raise UserError(f"--cpu-devices must be at least 1, got {cpu_devices}.")
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if jax.config.jax_platforms == "cpu" or not (_has_tpu() or _has_gpu()):
        _keep_freed_memory()
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    hosts.join()
    if hosts.in_group() and jax.default_backend() == "cpu":
        # CPU hosts can hang in their first collective when a program comes from the cache.
        jax.config.update("jax_enable_compilation_cache", False)


def _keep_freed_memory() -> None:
    """XLA allocates a CPU step's temporaries anew each time. glibc would unmap them, and every page would fault."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _has_gpu() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))


def _has_tpu() -> bool:
    """TPU VMs need their metadata server to learn the slice's shape. Their chips show up as devices."""
    return os.path.exists("/dev/accel0") or os.path.exists("/dev/vfio/0")
