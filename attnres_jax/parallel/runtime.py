"""The settings of JAX that hold for a whole process. Commands apply them; the library itself changes none."""

import ctypes
import os
import platform
import warnings

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import cache_folder, is_remote
from attnres_jax.parallel import hardware, hosts

# The files by which drivers show an accelerator. Looking for them does not start a JAX backend.
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_TPU_FILES = ("/dev/accel0", "/dev/vfio/0")

# The numbers of glibc's options, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def configure(cpu_devices: int | None = None) -> None:
    """Sets this process up, and joins its group of hosts if it has one. Call it before the first use of a device.

    Args:
        cpu_devices: If given, JAX ignores any accelerator and shows the CPU as this many devices.
    """
    _keep_libtpu_off_the_network()
    if cpu_devices is not None:
        _use_cpu_devices(cpu_devices)
    if will_run_on_cpu():
        _keep_freed_memory()
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # That is its older name, and JAX refuses to have both.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(hardware.GPU_SHARE))
    _cache_compiled_programs()

    if _any_exists(_TPU_FILES):
        os.environ.setdefault("JAX_COORDINATOR_PORT", str(hosts.PORT))
    hosts.join()
    if hosts.in_group() and _would_hang_with_cache():
        jax.config.update("jax_enable_compilation_cache", False)


def _would_hang_with_cache() -> bool:
    """Tells whether the hosts of a group must do without the cache of compiled programs.

    CPU hosts can hang in their first collective when a program comes from it. GPU hosts tune their kernels together,
    and only process 0 writes the cache. So unless they share its folder, the others would wait for a process that has
    no need to compile. A user who names a folder is taken to have named a shared one.
    """
    if jax.default_backend() == "gpu":
        return not os.environ.get("JAX_COMPILATION_CACHE_DIR")
    return jax.default_backend() == "cpu"


def _keep_libtpu_off_the_network() -> None:
    """Stops libtpu from reporting uptime, and from asking a metadata server where there is no TPU."""
    # Importing JAX has already set this to 1. libtpu reads it only when it starts.
    os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"
    # TPU VMs need their metadata server, to learn the shape of their slice.
    needs_metadata = _any_exists(_TPU_FILES) or hosts.asks_cluster()
    if not needs_metadata:
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")


def _use_cpu_devices(count: int) -> None:
    if count < 1:
        raise UserError(f"--cpu-devices must be at least 1, got {count}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def will_run_on_cpu() -> bool:
    """Tells whether the CPU was asked for, or this machine shows no accelerator. It starts no backend."""
    has_accelerator = _any_exists(_TPU_FILES) or _any_exists(_GPU_FILES)
    return jax.config.jax_platforms == "cpu" or not has_accelerator


def _keep_freed_memory() -> None:
    """XLA allocates a CPU step's temporaries anew each time. glibc would unmap them, and every page would fault."""
    libc_name, _ = platform.libc_ver()
    if libc_name != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never shrink the heap.
    libc.mallopt(_M_MMAP_MAX, 0)  # Take large blocks from the heap too.
    libc.mallopt(_M_ARENA_MAX, 1)  # Let all threads share that one heap.


def _cache_compiled_programs() -> None:
    """Keeps every compiled program on disk, in our own cache unless the user has named a folder to JAX."""
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
    elif is_remote(jax.config.jax_compilation_cache_dir):
        # JAX would pass the URL on to XLA for its tuning of GPU kernels, and XLA writes only to disks.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # One job may read an entry that another is still writing. JAX then compiles the program itself, so all is well.
    warnings.filterwarnings("ignore", message="Error reading persistent compilation cache entry")


def _any_exists(paths: tuple[str, ...]) -> bool:
    return any(os.path.exists(path) for path in paths)
