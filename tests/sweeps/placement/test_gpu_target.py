"""The real CUDA compiler, with no GPU. It has a folder of its own, as JAX would otherwise always look for a GPU."""

import json
import os
import subprocess
import sys

import pytest

from attnres_jax.base.errors import UserError
from sweeps.placement.target import chip_of
from tests.support.helpers import ROOT, attnres, write_yaml

COMPILER = ROOT / ".venv/cuda"
WITH_COMPILER = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(COMPILER)]), "XLA_FLAGS": ""}
needs_compiler = pytest.mark.skipif(not COMPILER.is_dir(), reason="needs the CUDA compiler of `make test-slow`")
RUN = {
    "variant": "block",
    "model": {"blocks": 2, "width": 192, "heads": 2, "mlp_width": 80, "dtype": "bfloat16", "remat": True},
    "data": {"context": 256},
    "train": {"batch": 16, "steps": 1000},
    "optimizer": {"qk_clip": 100},
}


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("h100-2", ["mesh.stage=2"]),
        ("h100-8", ["model.backbone=kimi_linear", "model.kimi.experts=8", "mesh.fsdp=8", "train.accumulate=2"]),
    ],
)
def test_a_small_step_of_each_backbone_compiles_with_its_kernels(tmp_path, target, settings):
    source = write_yaml(tmp_path / "run.yaml", RUN)
    options = ["--target", target, "--json", "--hlo", tmp_path / "hlo", *(f"--set={one}" for one in settings)]
    run = json.loads(attnres("plan", source, *options, env=WITH_COMPILER).stdout)["runs"][0]
    found, step = run["target"], run["target"]["step"]

    is_kimi = target == "h100-8"
    assert found["fits"] and found["state_bytes"] < found["bytes_per_chip"] < 2**30
    assert found["kernels"]["splash"] >= 2 and found["kernels"]["depth_attention"] >= 4
    assert (found["kernels"]["ragged"] >= 9) == (found["kernels"]["delta_rule"] >= 4) == is_kimi
    assert not [what for what in step["uncosted"] if what.startswith("the arithmetic")]
    assert step["seconds"] == pytest.approx(sum(step["seconds_by_part"].values()))
    assert found["chip_hours"] == pytest.approx(1000 * step["seconds"] * int(target[-1]) / 3600)
    assert (tmp_path / "hlo/2x192-block.hlo").read_text().startswith("HloModule")
    if is_kimi:
        # In both parts together, each weight comes once in bfloat16 and its gradient leaves once in float32.
        assert step["collective_bytes"] == pytest.approx(7 / 8 * 6 * run["total_params"], rel=0.15)
        assert 1 < step["flops"] * 8 * 1000 / run["flops"] < 2


@pytest.mark.slow
@needs_compiler
def test_heads_that_an_older_gpus_cudnn_lacks_are_refused_with_the_remedy(tmp_path):
    options = ["--target=a100-1", "--set=model.mixers=[mla]", "--set=model.head_dim=128"]
    done = attnres("plan", write_yaml(tmp_path / "run.yaml", RUN), *options, env=WITH_COMPILER, expect=2)
    assert "ATTNRES_SKIP_KERNELS=cudnn" in done.stderr


PLAIN_AND_KERNEL = """
import functools, json, jax, jax.numpy as jnp
from attnres_jax.layers.kernels import delta_rule, experts, softmax_attention
from attnres_jax.parallel.hardware import CHIPS
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.nn.sharding import sharding
from sweeps.placement import gpu_target, step_time

chip = CHIPS["h100"]
mesh = make_mesh({}, gpu_target.gpu_devices(chip, 1))

def flops(function, inputs):
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16, sharding=sharding(mesh)), inputs)
    both_passes = jax.value_and_grad(lambda inputs: jnp.sin(function(*inputs)).sum())
    with jax.set_mesh(mesh), gpu_target.without_cudnn(chip.gpu):
        text = jax.jit(both_passes).lower(inputs).compile(gpu_target.COMPILER_OPTIONS).as_text()
    return step_time.estimate_step(text, chip).flops

attention = softmax_attention.pair("cudnn", softmax_attention.Problem(128, 1, 64, 64, "bfloat16"))
grouped = experts.pair("grouped_gpu", 256, 128, "bfloat16")
kernel, xla = (delta_rule.pair(form, 64, 32, "bfloat16") for form in ("delta_gpu", "xla"))
print(json.dumps({
    "attention": flops(lambda *x: attention.fast(*x)[:-2], attention.inputs) / flops(attention.plain, attention.inputs),
    "experts": flops(grouped.fast, grouped.inputs) / flops(grouped.plain, grouped.inputs),
    "delta rule": flops(kernel.fast, kernel.inputs) / flops(xla.fast, xla.inputs),
}))
"""


@pytest.mark.slow
@needs_compiler
def test_each_kernel_declares_the_flops_that_its_plain_form_compiles_to():
    done = subprocess.run([sys.executable, "-c", PLAIN_AND_KERNEL], env=WITH_COMPILER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ratios = json.loads(done.stdout)
    # The kernel skips the masked half, and makes the logits again: 7 products for 6.
    assert ratios["attention"] == pytest.approx(129 / 256 * 7 / 6, rel=1e-3)
    assert ratios["experts"] == pytest.approx(2 / 4, rel=1e-3)  # A token takes 2 of the 4.
    # XLA keeps two sums of the decay for the backward pass. Each is 1/79 of all, and the kernel makes them again.
    assert ratios["delta rule"] == pytest.approx(81 / 79, rel=1e-3)


@pytest.mark.parametrize(
    ("target", "message"),
    [("h100", "as in h100-8"), ("h100-12", "whole nodes"), ("h100-0", "whole nodes"), ("h900-8", "Chips: v4")],
)
def test_a_wrong_target_is_refused(target, message):
    with pytest.raises(UserError, match=message):
        chip_of(target)


def test_a_chip_may_have_a_dash_in_its_name():
    assert [chip_of(name) for name in ("A100-40gb-4", "a100-40", "v5litepod-8")] == ["a100-40gb", "a100", "v5e"]
