"""Schemes that use each part of the interface, and a way to register them for one test."""

import contextlib

import jax
import jax.numpy as jnp

from attnres_jax import AttentionInputs, Clock, PreNorm, StackShape, declare, register_scheme
from attnres_jax.residuals import registry
from tests.support.helpers import make_config

DECAY = 0.75


class Busy(PreNorm):
    """Logs and adds to the loss in every member, draws once a site and step, and keeps a running mean."""

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.clock = Clock()
        self.centre = declare((shape.width,), 0.0, "state")

    def start(self, embedding):
        self.log("square", embedding**2)
        self.add_loss(0.5 * embedding**2)
        return embedding

    def seals(self, index):
        return index in (0, 1)

    def seal(self, index, carry):
        self.log("square", carry**2)
        self.add_loss(0.25 * carry**2)
        return carry * self.noise(100 + index)

    def read(self, index, carry, sources):
        return super().read(index, carry - self.centre[...] + 0.1 * sum(sources), sources)

    def write(self, index, carry, output, memo):
        self.log("noise", self.noise(index))
        self.add_loss(output**2)
        return carry + output * self.noise(index) / (1 + self.clock.step)

    def read_out(self, carry, sources):
        self.log("centre", carry, axis=(0, 1))
        self.add_loss(2 * carry**2)
        return super().read_out(carry, sources)

    def after_update(self, logged):
        self.centre[...] = DECAY * self.centre[...] + (1 - DECAY) * logged["centre"][0]

    def noise(self, index):
        if not self.is_training():
            return 1.0
        return jax.random.uniform(self.clock.key(index), (), jnp.float32, 0.5, 1.5)


class ThreeWays(PreNorm):
    """Hands attention three unlike inputs."""

    def read(self, index, carry, sources):
        x, memo = super().read(index, carry, sources)
        if index % 2 == 1 or index == self.shape.sublayers:
            return x, memo
        return AttentionInputs(query=x, key=jnp.roll(x, 1, axis=-1), value=jnp.sin(x)), memo


def declared(scheme_class, width=8, sublayers=4, **settings):
    return scheme_class(StackShape(width, sublayers, 1e-6), scheme_class.settings_class(**settings))


@contextlib.contextmanager
def registered(scheme_class, *layers):
    """Yields the config of a small model with this scheme."""
    register_scheme("under_test", scheme_class)
    try:
        yield make_config({"variant": "under_test"}, *layers)
    finally:
        del registry._of_program["scheme", "under_test"]
