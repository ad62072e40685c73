"""GPUs that are not attached. XLA compiles for them from their data sheet, with no driver and no cuDNN."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Sequence
from unittest import mock

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.parallel.hardware import CHIPS, GPU, GPUS_PER_NODE, Chip
from experiments.bench.gpu_program import ATTENTION, ATTENTION_BACKWARD

# XLA's own matmul kernels would need a device to be tuned on, and the mock takes the place of cuDNN's.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_mock_custom_calls": True}

_MOST_GPUS = 4096
_CUDNN_VERSION = (9, 23, 0)
# The bytes of shared memory that a block may ask for, by compute capability, from CUDA's programming guide.
_SHARED_MEMORY = {(8, 0): 163 * 1024, (8, 9): 99 * 1024, (9, 0): 227 * 1024, (10, 0): 227 * 1024}


def parse_gpus(target: str) -> tuple[str, int] | None:
    """Reads a name such as `h100-8` as a key of `CHIPS` and a count. Returns None if it names no GPU."""
    name = target.lower()
    if name in CHIPS and CHIPS[name].gpu:
        raise UserError(f"--target '{target}': add the number of GPUs, as in {name}-8.")
    match = re.fullmatch(r"(.+)-(\d{1,6})", name)
    if match is None or match[1] not in CHIPS or not CHIPS[match[1]].gpu:
        return None
    count = int(match[2])
    if not (0 < count <= GPUS_PER_NODE or (count % GPUS_PER_NODE == 0 and 0 < count <= _MOST_GPUS)):
        raise UserError(f"--target '{target}': give 1 to {GPUS_PER_NODE} GPUs, or whole nodes of up to {_MOST_GPUS}.")
    return match[1], count


def gpu_devices(chip: Chip, count: int) -> Sequence[jax.Device]:
    """Returns `count` devices in nodes of 8, and confines this process's own work to the CPU."""
    assert chip.gpu is not None
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UserError(
            "Compiling for a GPU needs XLA's CUDA compiler, but no GPU: "
            f"pip install jax-cuda12-plugin=={jax.__version__} nvidia-cuda-nvcc-cu12"
        )
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # This finds the plugins.
    from jax.experimental import topologies

    per_node = min(count, GPUS_PER_NODE)
    topology = f"{count // per_node}x1x{per_node}"
    sheet = _data_sheet(chip.gpu, chip.memory)
    return topologies.get_topology_desc(platform="cuda", target_config=sheet, topology=topology).devices


@contextlib.contextmanager
def without_cudnn(gpu: GPU) -> Iterator[None]:
    """Lets cuDNN's attention be traced for `gpu`, as a call that XLA leaves alone. Its workspace goes uncounted."""

    def capability(text: str) -> tuple[int, ...]:
        return tuple(int(number) for number in text.split("."))

    major, minor, patch = _CUDNN_VERSION
    with mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 10_000 * major + 100 * minor + patch,
        check_compute_capability=lambda least: gpu.capability >= capability(least),
        is_cuda_compute_capability_equal=lambda other: gpu.capability == capability(other),
        get_custom_call_name=lambda bias, dropout, is_backward: ATTENTION_BACKWARD if is_backward else ATTENTION,
    ):
        yield


def _data_sheet(gpu: GPU, memory: float) -> str:
    """Returns XLA's `GpuTargetConfigProto` as text. The clock and the cache only steer its fusions, and are typical."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    shared_memory = _SHARED_MEMORY[gpu.capability]
    return f"""
        gpu_device_info {{
            name: "{gpu.name}"
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {gpu.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
            device_memory_size: {int(memory)} memory_bandwidth: {int(gpu.memory_rate)} l2_cache_size: {50 * 2**20}
            shared_memory_per_block: {48 * 1024} shared_memory_per_block_optin: {shared_memory}
            shared_memory_per_core: {shared_memory + 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            max_blocks_per_multiprocessor: 32
            driver_version: "12.9.0" runtime_version: "12.9.0" dnn_version: "{".".join(map(str, _CUDNN_VERSION))}"
        }}
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
    """
