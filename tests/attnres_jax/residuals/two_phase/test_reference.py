"""No fast path may ignore an edit of the direct form."""

import inspect
import sys

import jax
import numpy as np
import pytest

from attnres_jax import BlockAttnRes, FullAttnRes
from attnres_jax.model.backends import backends_of
from attnres_jax.nn import norm
from attnres_jax.residuals import attnres
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.two_phase import reference
from tests.support.helpers import make_model
from tests.support.schemes import config_of, random_scheme, toy_branch

EMBEDDING = np.random.default_rng(0).normal(size=(1, 2, 8)).astype(np.float32)
plain_read = BlockAttnRes.read
EDITS = [
    (BlockAttnRes, "read", lambda self, index, carry, sources: plain_read(self, index, carry, sources[-1:])),
    (BlockAttnRes, "write", lambda self, index, carry, output, memo: carry - output),
    (attnres, "depth_softmax", jax.nn.sigmoid),
    (attnres, "weighted_sum", lambda weights, sources: sum(sources)),
    (norm.RMSNorm, "__call__", lambda self, x: x),
]


@pytest.mark.parametrize("scheme_class", [BlockAttnRes, FullAttnRes])
def test_the_direct_form_is_the_one_that_the_two_phase_loop_was_verified_against(scheme_class):
    """After an edit of it, bring the two-phase loop into line, and only then change the hash."""
    assert reference.code_hash(reference.replaced_functions(scheme_class)) == reference.VERIFIED_HASH


def test_the_hash_covers_every_function_that_the_direct_loop_calls():
    scheme = random_scheme(config_of("block"), np.float32)
    called = set()

    def note_call(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("attnres_jax."):
            called.add((frame.f_globals["__name__"], frame.f_code.co_qualname.partition(".<locals>")[0]))

    jax.clear_caches()
    sys.setprofile(note_call)
    try:
        jax.eval_shape(jax.grad(lambda x: run_depth(scheme, toy_branch, x)[0].sum()), EMBEDDING)
    finally:
        sys.setprofile(None)
    functions = map(inspect.unwrap, reference.replaced_functions(BlockAttnRes))
    hashed = {(function.__module__, function.__qualname__) for function in functions}
    of_scheme = {name for module, name in called - hashed if not module.endswith((".extras", ".dispatch"))}
    assert hashed <= called
    assert of_scheme == {"one_input", "DepthLoop.__init__", "DepthLoop.start", *BOOKKEEPING}


BOOKKEEPING = ("DepthLoop._recording_between_sites", "DepthLoop._take_extras")


@pytest.mark.parametrize(("owner", "name", "edited"), EDITS, ids=[name for _, name, _ in EDITS])
def test_every_back_end_follows_an_edit(monkeypatch, owner, name, edited):
    config = config_of("block")
    scheme = random_scheme(config, np.float32)
    before, _ = run_depth(scheme, toy_branch, EMBEDDING)
    monkeypatch.setattr(owner, name, edited)
    expected, _ = run_depth(scheme, toy_branch, EMBEDDING)
    assert not np.allclose(expected, before, atol=1e-3)
    for backend in ("auto", "xla", "one_token", "pallas_tpu", "pallas_gpu"):
        np.testing.assert_array_equal(run_depth(scheme, toy_branch, EMBEDDING, backend=backend)[0], expected)
    backends = backends_of(make_model(config), "cpu")
    assert backends.names["depth"] == "direct"
    assert "has been edited" in backends.fallbacks[0]


def test_prose_is_no_edit():
    def versions():
        def double(x):
            return 2 * x

        yield double

        def double(x: float) -> float:
            """Says more."""
            return 2 * x  # And more.

        yield double

        def double(x):
            return 3 * x

        yield double

    plain, explained, edited = (reference.code_hash((function,)) for function in versions())
    assert plain == explained != edited
