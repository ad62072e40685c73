from attnres_jax.parallel.hardware import chip


def test_a_chip_is_found_by_the_name_that_jax_gives_it():
    assert chip("TPU v5 lite").memory == 16 * 2**30
    assert chip("TPU v5").memory == 95 * 2**30
    assert chip("NVIDIA H100 80GB HBM3").peak_flops == 989e12
    assert chip("cpu") is None
