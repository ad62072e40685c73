import importlib.util
import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.nn.params import bind
from attnres_jax.parallel import runtime
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.two_phase import operators
from experiments.bench import decode, mixing, tpu_program, traffic
from experiments.bench.interleaving import compare, interleave
from sweeps.checkups import benchmarks
from sweeps.cli import app
from tests.support import oracle
from tests.support.helpers import (
    MICRO,
    ROOT,
    attnres,
    make_config,
    make_model,
    random_batch,
    random_weights,
    write_yaml,
)

SHAPE = ["--set=model.width=16", "--set=data.context=8", "--repeats=3", "--variant=full", "--json"]


def test_a_step_ratio_is_the_median_of_the_ratios_within_rounds():
    assert compare({"prenorm": [1, 2, 4], "block": [3, 3, 4]}).step_ratio["block"] == 1.5
    assert compare({"prenorm": [1, 2, 4], "block": [4, 2, 4]}).step_ratio["block"] == 1  # Not 4 / 2.


def test_every_round_makes_every_call_and_the_first_is_not_timed():
    made = []
    seconds = interleave({name: lambda name=name: made.append(name) for name in "abc"}, 5)
    rounds = ["".join(made[start : start + 3]) for start in range(0, len(made), 3)]
    assert [sorted(one) for one in rounds] == [list("abc")] * 6 and len(set(rounds)) > 1
    assert [len(values) for values in seconds.values()] == [5] * 3


def test_times_are_read_from_the_given_clock():
    assert interleave({"a": lambda: None}, 2, clock=iter([0, 1, 10, 12, 20, 23]).__next__) == {"a": [2, 3]}


def test_all_stands_for_every_built_in_scheme():
    assert list(benchmarks.variant_configs(["all"], ["model.blocks=1"])) == list(BUILT_IN_SCHEMES)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["mixing", "--cpu-time"], ["decode", "--batch=1"]])
def test_a_plugin_is_timed_against_prenorm(command, monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change this whole process.
    shape = ["--set=model={blocks: 1, width: 16}", "--set=data.context=2", "--set=train.batch=8", "--repeats=1"]
    arguments = ["bench", *command, *shape, f"--plugin={ROOT}/examples/own_scheme.py", "--json"]
    found = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    cost = found["by_batch"]["1"] if "decode" in command else found
    assert list(cost["step_ratio"]) == ["prenorm", "embedding_skip"]
    assert cost["step_seconds"]["embedding_skip"] > 0


@pytest.mark.parametrize("variant", ["block", "full"])
def test_the_stacked_baseline_is_the_same_model(variant):
    mixing.register_stacked()
    model = make_model(make_config({"variant": f"{variant}_stacked"}))
    config = make_config({"variant": variant, "residual": {"sublayers_per_block": 2} if variant == "block" else {}})
    weights, tokens = random_weights(model, np.float32), random_batch(config)[:, :-1]
    expected = oracle.logits(jax.tree.map(np.float64, weights), tokens, config)
    np.testing.assert_allclose(jax.jit(lambda w: bind(model, w)(tokens))(weights), expected, atol=1e-4)


@pytest.mark.parametrize(("blocks", "size"), [(8, 1), (8, 4), (7, 3)])
def test_the_counted_traffic_is_what_the_operators_move(blocks, size, monkeypatch):
    moved, run = [], operators._run

    def counting(formula, backend, eps, vectors, rows):
        found = run(formula, backend, eps, vectors, rows)
        moved.extend(leaf for leaf in jax.tree.leaves((rows, found)) if leaf.shape[-1] == 8)
        return found

    monkeypatch.setattr(operators, "_run", counting)
    scheme = make_model(
        make_config({"variant": "block", "model.blocks": blocks, "residual.sublayers_per_block": size})
    ).residual
    scheme = bind(scheme, random_weights(scheme, np.float32))
    jax.eval_shape(
        lambda x: run_depth(scheme, lambda _, x: (x, {}), x, backend="pallas_tpu"), np.ones((1, 1, 8), np.float32)
    )
    additions = sum(site % size > 0 for site in range(2 * blocks))
    assert traffic.rows_moved(2 * blocks, size) * 2 * blocks == pytest.approx(len(moved) + 3 * additions)


@pytest.mark.slow
def test_mixing_measures_each_variant_and_depth_against_prenorm():
    found = json.loads(attnres("bench", "mixing", *SHAPE, "--sublayers=2", "--sublayers=4").stdout)
    assert found["step_ratio"]["prenorm"] == found["memory_ratio"]["prenorm"] == 1
    assert found["step_ratio"]["full"] > 0 and found["memory_ratio"]["full"] != 1
    assert found["by_sublayers"]["2"]["temporary_bytes"]["full"] < found["temporary_bytes"]["full"]
    assert 0 < found["matmul_share"] < 1


@pytest.mark.slow
def test_decoding_variants_share_the_backbones_arrays_where_their_shapes_agree(monkeypatch):
    used, generator = [], decode.Generator
    monkeypatch.setattr(decode, "Generator", lambda *args: used.append(args[1]) or generator(*args))
    backbone, base = decode._SharedBackbone(), {"model": {"vocab_size": 19, "blocks": 1}, "data.context": 2}
    first = backbone.one_token(make_config(base, {"variant": "prenorm"}), 2)
    logits = first()
    backbone.one_token(make_config(base, {"variant": "full"}), 2)()
    shared = {name for name, array in used[0].items() if array is used[1].get(name)}
    assert "embedding" in shared and shared == {name for name in used[0] if not name.startswith("residual.")}
    assert len(backbone.caches) == 1
    backbone.one_token(make_config(base, {"model.width": 16}), 2)()
    assert len(backbone.caches) == 2
    np.testing.assert_allclose(first(), logits, atol=1e-5)  # With one block, both write the same to the caches.


@pytest.mark.slow
def test_decode_measures_each_batch(monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change this whole process.
    command = ["bench", "decode", *SHAPE, "--set=model.blocks=1", "--set=data.context=2", "--batch=3"]
    found = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["by_batch"]
    assert list(found) == ["3"] and found["3"]["step_ratio"]["prenorm"] == 1 != found["3"]["step_ratio"]["full"]


@pytest.mark.slow
def test_sweep_does_not_count_the_pass_that_fills_the_cache(tmp_path):
    study = write_yaml(
        tmp_path / "study.yaml", {"base": MICRO, "variants": ["rezero"], "sizes": {"a": {"model.width": 6}}}
    )
    done = attnres("bench", "sweep", study, "--repeats=1", "--json")
    assert done.stderr.count("Sweep 1 of 1") == 2
    for parts in (json.loads(done.stdout)[case] for case in ("in_sweep", "alone")):
        assert all(0 < part["median"] <= parts["total"]["median"] for part in parts.values())


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")
def test_the_compilers_traffic_includes_the_kernels_bytes():
    from attnres_jax.nn.sharding import sharding
    from attnres_jax.parallel.mesh import make_mesh
    from sweeps.placement.target import slice_devices

    mesh = make_mesh({}, slice_devices("v5e-4")[:1])
    query = jax.ShapeDtypeStruct((1024,), "float32", sharding=sharding(mesh))
    row = jax.ShapeDtypeStruct((8, 512, 1024), "bfloat16", sharding=sharding(mesh))
    with jax.set_mesh(mesh):
        lowered = jax.jit(lambda *args: operators.attend("pallas_tpu", 1e-6, *args)[0]).lower([query] * 4, [row] * 5)
    compiled, rows_moved = lowered.compile(), pytest.approx(9 * 2 * row.size, rel=0.01)
    assert compiled.cost_analysis()["bytes accessed"] == rows_moved
    assert tpu_program.hbm_bytes(compiled.as_text()) == rows_moved  # Each row comes from HBM or ends there.


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")
def test_an_estimate_sets_every_figure_against_prenorms():
    shape = ["--set=model.blocks=2", "--set=model.width=128", "--set=model.heads=1", "--set=data.context=16"]
    found = json.loads(attnres("bench", "mixing", *shape, "--variant=full", "--target=v5e-4", "--json").stdout)
    assert all(0 < found["hbm_bytes"][name] < found["traffic_bytes"][name] for name in ("prenorm", "full"))
    assert all(
        found[key]["prenorm"] == 1 != found[key]["full"] for key in ("traffic_ratio", "hbm_ratio", "cycle_ratio")
    )


TPU_PROGRAM = """
%fused (p: bf16[10,10]) -> f32[10] {
  %p = bf16[10,10]{1,0:T(8,128)(2,1)} parameter(0)
  ROOT %inside = f32[10]{0} reduce(%p), backend_config={"estimated_cycles":"1000"}
}

ENTRY %main (x: bf16[10,10]) -> f32[] {
  %x = bf16[10,10]{1,0:T(8,128)(2,1)} parameter(0)
  %sums = f32[10]{0:T(128)S(1)} fusion(%x), calls=%fused, backend_config={"estimated_cycles":"7"}
  %start = (f32[10]{0}, f32[10]{0:T(128)S(1)}, u32[]{:S(2)}) copy-start(%sums)
  %done = f32[10]{0} copy-done(%start)
  %pair = (pred[3]{0}, f32[]{:T(128)}) custom-call(%done, %sums), custom_call_target="tpu_custom_call", more={
"tile":"1"
}, backend_config={"estimated_cycles":"100"}
  ROOT %result = f32[]{:T(128)} get-tuple-element(%pair), index=1
}
"""


def test_a_tpu_programs_figures_leave_out_on_chip_memory_and_the_insides_of_fusions():
    assert tpu_program.hbm_bytes(TPU_PROGRAM) == 200 + 40 + (40 + 3 + 4)  # The fusion, the copy, the kernel.
    assert tpu_program.cycles_outside_kernels(TPU_PROGRAM) == 7
