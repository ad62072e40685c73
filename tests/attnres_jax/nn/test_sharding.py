import jax
import pytest

from attnres_jax.nn.sharding import sharding
from attnres_jax.parallel.mesh import make_mesh


@pytest.mark.parametrize(("vocab", "rows_per_device"), [(256, 32), (257, 257), (258, 129), (260, 130)])
def test_mesh_axes_that_would_split_an_array_unevenly_are_left_out(vocab, rows_per_device):
    """The expert axis splits a vocabulary first. At 260 the tensor axis divides the whole, but not the halves."""
    mesh = make_mesh({"expert": 2, "tensor": 4}, jax.devices()[:8])
    shape = (vocab, 16)
    assert sharding(mesh, ("vocab", "width"), shape).shard_shape(shape) == (rows_per_device, 16)
