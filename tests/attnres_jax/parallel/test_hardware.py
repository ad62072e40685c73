import pytest

from attnres_jax.parallel.hardware import CHIPS, chip


@pytest.mark.parametrize(
    ("device_kind", "name"),
    [
        ("TPU v4", "v4"),
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU v5p", "v5p"),
        ("TPU v6 lite", "v6e"),
        ("TPU7x", "tpu7x"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
        ("cpu", None),
    ],
)
def test_a_chip_is_found_by_the_name_that_jax_gives_it(device_kind, name):
    assert chip(device_kind) is CHIPS.get(name)


@pytest.mark.parametrize("name", ["v4", "v5e", "v5p", "v6e", "tpu7x"])
def test_a_tpus_figures_are_those_in_jax(name):
    from jax.experimental.pallas import tpu

    if not hasattr(tpu, "get_tpu_info_for_chip"):
        pytest.skip("needs a JAX that describes chips which are not attached")
    cores_per_device = 2 if name in ("v4", "v5p") else 1
    info = tpu.get_tpu_info_for_chip(tpu.ChipVersion(name.removeprefix("tpu")), cores_per_device)
    assert CHIPS[name].peak_flops == pytest.approx(cores_per_device * info.bf16_ops_per_second, rel=0.01)
    assert CHIPS[name].memory == pytest.approx(cores_per_device * info.hbm_capacity_bytes, rel=0.02)
