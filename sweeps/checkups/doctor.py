"""The doctor, which tries on new hardware everything that a sweep will rely on.

A check that fails says what to do about it, and never keeps the later ones from running.
"""

import contextlib
import functools
import importlib.metadata
import platform
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from packaging.requirements import Requirement

from attnres_jax.base.paths import PARTIAL_SUFFIX, delete_tree
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.layers.kernels import delta_rule, experts, flash, softmax_attention
from attnres_jax.model.backends import backends_of
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn import kernels
from attnres_jax.nn.sharding import sharding
from attnres_jax.parallel import hardware, hosts, runtime
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records.files import Record, list_writable_folder
from attnres_jax.records.run import Measurements
from attnres_jax.records.status import Status
from attnres_jax.residuals import dispatch
from attnres_jax.residuals.attnres import BlockSettings
from attnres_jax.training.loop import train
from sweeps.checkups import cluster
from sweeps.planning.runs import Run, plan_run

type CheckStatus = Literal["ok", "warning", "failed", "skipped"]

_PACKAGES = ("attnres-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")
_PLUGINS = ("libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin")
_STEPS = 12
_STOP_STEP = 4
# Below this share of an accelerator's peak, the short run gets a warning.
_LOW_UTILISATION = 0.1
_NO_KERNEL = f"Set data.context to a multiple of {flash.LENGTH_MULTIPLE}; a GPU needs bfloat16 and an A100 or newer."
_BAD_KERNEL = "Upgrade JAX. Until then, a run on an accelerator takes the slower plain form, and says so."


class Check(Record):
    """What one check found."""

    name: str
    """What was checked."""

    status: CheckStatus
    """A warning is about speed. After a failure, do not train here."""

    detail: str
    """What was seen."""

    remedy: str | None = None
    """What to do about a warning or a failure."""

    values: dict[str, Any]
    """The figures and names behind `detail`."""


class Diagnosis(Record):
    """What `attnres doctor --json` prints."""

    ok: bool
    """Whether no check has failed."""

    checks: list[Check]
    """The checks in their order."""


def examine(folder: Path | None = None, study: str | None = None, assignments: Sequence[str] = ()) -> Iterator[Check]:
    """Yields each check as it ends. In a group, every host must call this.

    Args:
        folder: Where to try saving, such as a bucket. By default it is a temporary folder.
        study: A preset or a study file, whose corpus is to be read.
        assignments: Its `KEY=VALUE` texts, as `--set` takes them.
    """
    yield _guarded("versions", _versions, "Install attnres again with pip, which picks versions that fit.")
    # This must come before JAX takes the devices here.
    shares = _guarded("shares", cluster.check_shares, "Sweep with --jobs 1, which gives each run the whole machine.")
    devices = _guarded("devices", _devices, "Install the extra `cuda` or `tpu`, and end any process on the devices.")
    yield devices
    if not devices.values:
        return
    yield shares

    for backbone in ("dense", "kimi_linear"):
        config = _config(backbone, on_accelerator=True)
        yield _guarded(f"back ends, {backbone}", functools.partial(_backends, config), "Upgrade JAX.")
    for name, form, make_pair in _fast_forms():
        yield _guarded(name, functools.partial(_compare, form, make_pair), _BAD_KERNEL)
    yield _guarded("collective", _collective, "Check the links between the devices; on GPUs, set NCCL_DEBUG=WARN.")

    if study is not None:
        read_corpus = functools.partial(cluster.check_corpus, study, assignments)
        yield _guarded("corpus", read_corpus, "Give data.corpus as the hosts see it, such as a gs:// URL.")
    if folder is not None:
        yield _guarded("lease", functools.partial(_lease, folder), "Give an --out that all hosts share and may write.")

    short_run = _ShortRun(folder)
    yield _guarded("save and restore", short_run.save_and_restore, "Check that --out is writable and has room.")
    yield _guarded("short run", short_run.speed, "Mend the failures above. If memory ran out, end other processes.")


def _guarded(name: str, check: Callable[[], dict[str, Any]], remedy: str) -> Check:
    """A check returns the fields of its `Check`. Any error is a failure, with `remedy` unless it names its own."""
    try:
        fields = check()
    except Exception as error:
        fields = {"status": "failed", "detail": f"{type(error).__name__}: {error}".splitlines()[0]}
    needs_remedy = fields["status"] in ("warning", "failed")
    return Check(name=name, **{"values": {}, "remedy": remedy if needs_remedy else None, **fields})


def _versions() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in (*_PACKAGES, *_PLUGINS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    detail = ", ".join(f"{name} {version}" for name, version in versions.items())

    for text in importlib.metadata.requires("attnres-jax") or []:
        wanted = Requirement(text)
        found = versions.get(wanted.name)
        if found and wanted.marker is None and not wanted.specifier.contains(found, prereleases=True):
            return {"status": "failed", "detail": f"{detail}; but it needs {wanted}", "values": versions}
    return {"status": "ok", "detail": detail, "values": versions}


def _devices() -> dict[str, Any]:
    kind = jax.devices()[0].device_kind
    memory = hardware.device_memory()
    values = {"platform": jax.default_backend(), "kind": kind, "devices": jax.device_count(), "memory": memory}
    values |= {"hosts": jax.process_count(), "cores": len(hardware.usable_cores())}
    detail = f"{values['devices']} x {kind}, on {values['hosts']} host(s) with {values['cores']} core(s) each"
    found = {"status": "ok", "detail": detail, "values": values}
    if not _is_on_cpu() and hardware.chip(kind) is None:
        return found | {"status": "warning", "remedy": "Its peak is not known. Set logging.peak_flops."}
    if _is_on_cpu() and not runtime.will_run_on_cpu():
        return found | {"status": "failed", "detail": f"{detail}, although this machine has an accelerator"}
    return found


def _backends(config: RunConfig) -> dict[str, Any]:
    names, fallbacks = backends_of(Decoder(config, config.model.vocab_size or 0), jax.default_backend())
    detail = ", ".join(f"{part}: {name}" for part, name in names.items())
    if fallbacks:
        detail = " ".join([f"{detail}.", *fallbacks])
        return {"status": "warning", "detail": detail, "values": names, "remedy": _NO_KERNEL}
    return {"status": "ok", "detail": detail, "values": names}


def _fast_forms() -> list[tuple[str, str, Callable[[str], kernels.Pair]]]:
    """Returns each check's name, the form that this machine would like to take, and what compares it."""
    attention, depth, grouping, recurrence = {
        "cpu": ("plain", "xla", "tiled", "xla"),
        "tpu": ("splash", "pallas_tpu", "ragged", "xla"),
        "gpu": ("cudnn", "pallas_gpu", "grouped_gpu", delta_rule.KERNEL),
    }[jax.default_backend()]
    dtype = "float32" if _is_on_cpu() else "bfloat16"
    dense = softmax_attention.Problem(1024, 1, 128, 128, dtype)
    latent = dense._replace(key_size=192)
    return [
        ("attention kernel, dense", attention, lambda form: softmax_attention.pair(form, dense)),
        ("attention kernel, kimi_linear", attention, lambda form: softmax_attention.pair(form, latent)),
        ("depth kernel", depth, lambda form: dispatch.pair(form, 448, BlockSettings())),
        ("experts", grouping, lambda form: experts.pair(form, 256, 144, dtype)),
        ("delta rule", recurrence, lambda form: delta_rule.pair(form, 128, 64, dtype)),
    ]


def _compare(form: str, make_pair: Callable[[str], kernels.Pair]) -> dict[str, Any]:
    if form == "plain":
        return {"status": "skipped", "detail": "this machine takes the plain form"}
    pair = make_pair(form)
    error = pair.error()
    tolerance = kernels.TOLERANCES[pair.dtype]
    detail = f"{form} differs from the plain form by {error:.1e} in {pair.dtype}, and may by {tolerance:.0e}"
    values = {"error": error if np.isfinite(error) else None, "tolerance": tolerance}
    return {"status": "ok" if error <= tolerance else "failed", "detail": detail, "values": values}


def _collective() -> dict[str, Any]:
    """Each device holds a row of its own number, and all get the sum of the rows."""
    count = jax.device_count()
    mesh = make_mesh({"data": count}, jax.devices())
    shape = (count, 2**22)
    rows = jax.jit(lambda: jax.lax.broadcasted_iota(jnp.float32, shape, 0) + 1, out_shardings=sharding(mesh, ["batch"]))
    add_up = jax.jit(lambda rows: rows.sum(axis=0), out_shardings=sharding(mesh))
    held = rows()
    sums = np.asarray(add_up(held).addressable_data(0))
    start = time.perf_counter()
    add_up(held).block_until_ready()
    seconds = time.perf_counter() - start
    if not np.all(sums == count * (count + 1) / 2):
        return {"status": "failed", "detail": f"a sum over {count} device(s) is wrong"}
    detail = f"a sum of 16 MiB from each of {count} device(s) is right, and takes {1000 * seconds:.1f} ms"
    return {"status": "ok", "detail": detail, "values": {"seconds": seconds}}


def _lease(folder: Path) -> dict[str, Any]:
    with _scratch(folder) as scratch:
        return cluster.check_lease(scratch)


class _ShortRun:
    """A real run of a few steps, which is stopped once and resumed."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._ended: tuple[Run, Measurements] | None = None

    def save_and_restore(self) -> dict[str, Any]:
        if hosts.in_group() and self._folder is None:
            return {"status": "skipped", "detail": "a group of hosts needs --out, a folder that all can reach"}
        run = plan_run(_config("dense", on_accelerator=not _is_on_cpu()))
        assert run.store is not None
        with _scratch(self._folder) as folder:
            train_until = functools.partial(train, run.config, run.store, run.account, run.identity, folder)
            train_until(lambda step: step == _STOP_STEP)
            measured = train_until(lambda step: False)
        assert measured is not None
        self._ended = (run, measured)
        if measured.resumed_from_step != _STOP_STEP:
            return {"status": "failed", "detail": f"the checkpoint of step {_STOP_STEP} could not be read back"}
        return {"status": "ok", "detail": f"a run resumed from step {_STOP_STEP}, with every checksum right"}

    def speed(self) -> dict[str, Any]:
        if self._ended is None:
            return {"status": "skipped", "detail": "it needs the check before it"}
        run, measured = self._ended
        if measured.status != Status.FINISHED or not measured.seconds:
            return {"status": "failed", "detail": f"it diverged: {measured.divergence}"}

        chip = hardware.chip(jax.devices()[0].device_kind)
        peak = chip.peak_flops if chip else _matmul_rate(run.config.model.dtype)
        utilisation = run.account.flops / measured.seconds / peak
        tokens_per_second = run.account.tokens * jax.device_count() / measured.seconds
        yardstick = "the peak" if chip else "the rate of one large matmul"
        detail = f"{run.config.size_name} Block: {tokens_per_second:,.0f} tokens/s, {utilisation:.0%} of {yardstick}"
        values = {"utilisation": utilisation, "tokens_per_second": tokens_per_second, "val_loss": measured.val_loss}
        found = {"status": "ok", "detail": detail, "values": values}
        if chip and utilisation < _LOW_UTILISATION:
            return found | {"status": "warning", "remedy": "Give the process more cores, and the devices to itself."}
        return found


@contextlib.contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    if parent is None:
        with tempfile.TemporaryDirectory(prefix="attnres-doctor-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
        return
    # With this ending, what a killed doctor leaves does not keep a sweep out of the folder.
    scratch = parent / f"attnres-doctor-{hosts.from_leader(lambda: uuid.uuid4().hex)}{PARTIAL_SUFFIX}"
    hosts.from_leader(lambda: list_writable_folder(scratch))
    try:
        yield scratch
    finally:
        hosts.from_leader(lambda: delete_tree(scratch))


def _config(backbone: str, on_accelerator: bool) -> RunConfig:
    """Returns a model that is large enough to fill an accelerator, or small enough for a CPU."""
    model: dict[str, Any] = {"blocks": 2, "width": 128, "heads": 2}
    context = 128
    rows_per_device = 4
    if on_accelerator:
        model = {"blocks": 4, "width": 1024, "heads": 8, "dtype": "bfloat16", "vocab_size": 512}
        context = 1024
        rows_per_device = 16
    if backbone != "dense":
        model |= {"backbone": backbone, "mlp_width": 256}
    settings = {
        "variant": "block",
        "model": model,
        "data": {"context": context, "eval_tokens": context},
        "train": {"batch": rows_per_device * jax.device_count(), "steps": _STEPS},
        "optimizer": {"lr": 1e-3},
    }
    return validate(RunConfig, settings)


def _matmul_rate(dtype: str) -> float:
    """Returns the FLOP/s of one device, at the best of a few tries."""
    side = 1024 if _is_on_cpu() else 8192
    matrix = jnp.ones((side, side), dtype)
    square = jax.jit(lambda matrix: matrix @ matrix)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        square(matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"
