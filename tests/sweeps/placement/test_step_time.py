"""The estimate of a step's time, on programs whose time is known on paper."""

import pytest

from attnres_jax.parallel.hardware import CHIPS
from experiments.bench.gpu_program import launches
from sweeps.placement.step_time import estimate_step

LAUNCH = 3e-6
GEMM = (
    'custom-call(%{0}, %{0}), custom_call_target="__cublas$lt$matmul", metadata={{op_name="jit(f)/part_MLP/dot"}}, '
    'backend_config={{"gemm_backend_config":{{"dot_dimension_numbers":{{"lhs_contracting_dimensions":["1"]}}}}}}'
)
CALLED = f"""
%double (a: f32[1000,1000]) -> f32[1000,1000] {{
  %a = f32[1000,1000]{{1,0}} parameter(0)
  ROOT %sum = f32[1000,1000]{{1,0}} add(%a, %a)
}}

%move_row (a: f32[1000,1000], i: s32[]) -> f32[1000,1000] {{
  %a = f32[1000,1000]{{1,0}} parameter(0)
  %i = s32[] parameter(1)
  %row = f32[1,1000]{{1,0}} dynamic-slice(%a, %i, %i), dynamic_slice_sizes={{1,1000}}
  ROOT %moved = f32[1000,1000]{{1,0}} dynamic-update-slice(%a, %row, %i, %i)
}}

%sliced_product (a: bf16[2,8192,8192]) -> (bf16[8192,8192], s8[64]) {{
  %a = bf16[2,8192,8192]{{2,1,0}} parameter(0)
  %part = bf16[1,8192,8192]{{2,1,0}} slice(%a), slice={{[0:1], [0:8192], [0:8192]}}
  %matrix = bf16[8192,8192]{{1,0}} bitcast(%part)
  ROOT %product = (bf16[8192,8192]{{1,0}}, s8[64]{{0}}) {GEMM.format("matrix")}
}}

%body (a: f32[1000,1000]) -> f32[1000,1000] {{
  %a = f32[1000,1000]{{1,0}} parameter(0)
  ROOT %doubled = f32[1000,1000]{{1,0}} fusion(%a), kind=kLoop, calls=%double
}}
"""
SQUARE = "f32[1000,1000]{1,0}"


def program(instruction):
    return f"""{CALLED}
ENTRY %main (x: f32[1000,1000]) -> f32[] {{
  %x = {SQUARE} parameter(0)
  %large = bf16[8192,8192]{{1,0}} parameter(1)
  %stack = bf16[2,8192,8192]{{2,1,0}} parameter(2)
  %i = s32[] parameter(3)
  ROOT %result = {instruction}
}}
"""


@pytest.mark.parametrize(
    ("instruction", "seconds", "part"),
    [
        (f"(bf16[8192,8192]{{1,0}}, s8[64]{{0}}) {GEMM.format('large')}", 2 * 8192**3 / 790e12 + LAUNCH, "mlp"),
        (
            "(bf16[8192,8192]{1,0}, s8[64]{0}) fusion(%stack), kind=kCustom, calls=%sliced_product",
            2 * 8192**3 / 790e12 + LAUNCH,
            "mlp",
        ),
        (f"{SQUARE} fusion(%x), kind=kLoop, calls=%double", 8e6 / 3e12 + LAUNCH, "other"),
        (f"{SQUARE} copy(%x)", 8e6 / 3e12 + LAUNCH, "other"),
        (f"{SQUARE} fusion(%x, %i), kind=kLoop, calls=%move_row", 8004 / 3e12 + LAUNCH, "other"),
        (
            f'{SQUARE} while(%x), condition=%c, body=%body, metadata={{op_name="f/residual_read/while"}}, '
            'backend_config={"known_trip_count":{"n":"7"}}',
            7 * (8e6 / 3e12 + LAUNCH),
            "residual",
        ),
        (
            f'{SQUARE} custom-call(%x), custom_call_target="__gpu$xla.gpu.triton", '
            r'backend_config={serialized_metadata = "{\22flops\22: \22790000000000\22}"}',
            1e-3 + LAUNCH,
            "other",
        ),
        (f"{SQUARE} all-reduce(%x), replica_groups={{{{0,1,2,3}}}}, x", 6e6 / 450e9 + LAUNCH, "collectives"),
        (f"{SQUARE} all-reduce(%x), replica_groups={{{{0,8}}}}, x", 4e6 / 50e9 + LAUNCH, "collectives"),
        ("f32[16000,1000]{1,0} all-gather(%x), replica_groups=[1,16]<=[16], x", 60e6 / 400e9 + LAUNCH, "collectives"),
        ("f32[125,1000]{1,0} reduce-scatter(%x), replica_groups=[2,8]<=[16], x", 3.5e6 / 450e9 + LAUNCH, "collectives"),
    ],
)
def test_the_time_on_an_h100_is_that_on_paper(instruction, seconds, part):
    step = estimate_step(program(instruction), CHIPS["h100"])
    assert step.seconds == pytest.approx(seconds, rel=1e-9)
    assert list(step.seconds_by_part) == [part] and not step.uncosted


@pytest.mark.parametrize(
    ("instruction", "named"),
    [
        (f'{SQUARE} custom-call(%x), custom_call_target="mystery"', "the arithmetic of mystery"),
        (f"{SQUARE} while(%x), condition=%c, body=%body", "further trips of a loop that depends on the data"),
        (f"{SQUARE} sort(%x), dimensions={{0}}", "further passes of a sort"),
        (f"{SQUARE} {GEMM.format('x')}", "the lower rate of matrix products in float32"),
    ],
)
def test_what_is_not_costed_is_listed(instruction, named):
    assert estimate_step(program(instruction), CHIPS["h100"]).uncosted == {named: 1}


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("[4,2]<=[2,4]T(1,0)", (0, 4)),
        ("mesh['a'=2,'b'=4] {'a'}", (0, 4)),
        ("mesh['a'=2,'b'=4] {'b'}", (0, 1, 2, 3)),
        ("mesh['a'=8] {'a':(2)2}", (0, 2)),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", (0, 4)),
    ],
)
def test_each_way_to_write_a_group_is_read(groups, first):
    [launch] = launches(program(f"{SQUARE} all-reduce(%x), replica_groups={groups}, to_apply=%double"))
    assert launch.group == first
