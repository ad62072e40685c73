"""A plugin full of schemes. In each faulty one, the comment `# Here` marks the line that a finding must name."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from attnres_jax import AttentionInputs, Clock, Scheme, Settings, SourceWeights, declare, register_scheme


class Plain(Scheme):
    """PreNorm with a gate that starts at 0, behind which most faults hide."""

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)
        self.gate = declare((), 0.0, "scalar")

    def read(self, index, carry, sources):
        return self.norms[index](carry + self.gate[...] * jnp.tanh(carry)), None

    def write(self, index, carry, output, memo):
        return carry + output


class NextToken(Plain):
    def read(self, index, carry, sources):
        ahead = jnp.roll(carry, -1, axis=1)  # Here
        return self.norms[index](carry + self.gate[...] * ahead), None


class FaintPooling(Plain):
    def write(self, index, carry, output, memo):
        self.log("size", jnp.square(output))
        pooled = pool(output)
        return carry + output + (1e-3 * jax.nn.relu(-self.gate[...]) * pooled).astype(carry.dtype)


def pool(x):
    flat = x.reshape(-1, x.shape[-1]).reshape(x.shape)
    return flat.mean(axis=1, keepdims=True)  # Here


class LeakInSeal(Plain):
    def seals(self, index):
        return index == 1

    def seal(self, index, carry):
        return jnp.pad(carry, ((0, 0), (0, 40), (0, 0)))[:, 40:]  # Here

    def read_out(self, carry, sources):
        return self.norms[-1](carry + self.gate[...] * sources[0])


class LeakInLateTraining(Plain):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.clock = Clock()

    def write(self, index, carry, output, memo):
        if self.is_training():
            backwards = output[:, ::-1]  # Here
            output = jnp.where(self.clock.step > 5000, backwards, output)
        return carry + output


class LeakIntoKeys(Plain):
    def read(self, index, carry, sources):
        x, _ = super().read(index, carry, sources)
        if index > 0:
            return x, None
        return AttentionInputs(x, jax.nn.softmax(x, axis=1), x), None  # Here


class OtherRows(Plain):
    def read(self, index, carry, sources):
        centre = carry.mean(axis=0)  # Here
        return self.norms[index](carry - self.gate[...] * centre), None


class PreviousToken(Plain):
    def read(self, index, carry, sources):
        behind = jnp.pad(carry, ((0, 0), (1, 0), (0, 0)))[:, :-1]  # Here
        return self.norms[index](carry + self.gate[...] * behind), None


class ByPosition(Plain):
    def read(self, index, carry, sources):  # Here
        positions = jnp.arange(carry.shape[1])[:, None]
        return self.norms[index](carry + self.gate[...] * positions), None


class Raises(Plain):
    def read(self, index, carry, sources):
        return self.norm[index](carry), None  # Here


class MisspeltRole(Plain):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.w = declare((shape.width,), 1.0, role="vectr")  # Here


class NoMemo(Plain):
    def read(self, index, carry, sources):
        return self.norms[index](carry)  # Here


class HalfWidth(Plain):
    def read(self, index, carry, sources):
        return self.norms[index](carry)[..., ::2], None  # Here


class ReadsUnsealed(Plain):
    def reads(self, index, history_length):
        return [0]  # Here


class Promotes(Plain):
    def write(self, index, carry, output, memo):
        return carry + (1 + self.gate[...]) * output  # Here


class GrowingCarry(Plain):
    def start(self, embedding):
        return [embedding]

    def read(self, index, carry, sources):
        return super().read(index, sum(carry), sources)

    def write(self, index, carry, output, memo):
        return [*carry, output]  # Here


class UnnamedState(Plain):
    def start(self, embedding):
        return embedding, jnp.zeros_like(embedding)  # Here

    def read(self, index, carry, sources):
        return super().read(index, sum(carry), sources)

    def write(self, index, carry, output, memo):
        return sum(carry), output


class WeightsWithoutTokens(Plain):
    def report_weights(self, index, memo):
        return SourceWeights(jnp.ones(1), [0])  # Here


class Undeclared(Plain):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.w = jnp.ones(shape.width)  # Here

    def write(self, index, carry, output, memo):
        return carry + self.w.astype(output.dtype) * output


class WritesItsState(Plain):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.mean = declare((), 0.0, "state")

    def read(self, index, carry, sources):
        self.mean[...] = carry.mean().astype(jnp.float32)  # Here
        return super().read(index, carry, sources)


class CheapOnPaper(Plain):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.matrix = declare((shape.width, shape.width), 0.0, "matrix")

    def write(self, index, carry, output, memo):
        return carry + output + output @ self.matrix[...].astype(output.dtype)

    def mixing_flops(self):
        return self.shape.sublayers * self.shape.width**2  # Here


class Rounded(Plain):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.switch = declare((), 1.0, "scalar")  # Here

    def write(self, index, carry, output, memo):
        return carry + jnp.ceil(self.switch[...]).astype(output.dtype) * output


class DropsAnOutput(Plain):
    def write(self, index, carry, output, memo):
        return carry + (output if index else jax.lax.stop_gradient(output))  # Here


class RootOfZero(Plain):
    def read(self, index, carry, sources):
        length = jnp.linalg.norm(self.gate[...] * carry, axis=-1, keepdims=True)  # Here
        return self.norms[index](carry + length), None


class CancelsInBfloat16(Plain):
    def write(self, index, carry, output, memo):
        small = (1 + 1e-3 * jnp.ones_like(output)) - 1
        return carry + 1e-3 * output / small  # Here


class MemoOnSelf(Plain):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.kept = nnx.data(None)

    def read(self, index, carry, sources):
        self.kept = carry  # Here
        return super().read(index, carry, sources)


class RandomFromNumPy(Plain):
    def read(self, index, carry, sources):  # Here
        noise = np.random.default_rng().normal(size=self.shape.width).astype(np.float32)
        return self.norms[index](carry + self.gate[...] * noise), None


class LossOfTheBatch(Plain):
    def read(self, index, carry, sources):  # Here
        self.add_loss(jnp.square(carry.mean(axis=(0, 1))))
        return super().read(index, carry, sources)


class AheadSettings(Settings):
    ahead: int = 0


class LeaksIfAsked(Plain):
    settings_class = AheadSettings

    def read(self, index, carry, sources):
        return super().read(index, jnp.roll(carry, -self.settings.ahead, axis=1), sources)  # Here


class Unusual(Plain):
    """Sound, but it does much that a careless check would refuse."""

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.decay = declare((shape.width,), 0.99, "scalar")
        self.order = np.arange(shape.width)[::-1]
        self.square = declare((), 0.0, "state")
        self.clock = Clock()

    def write(self, index, carry, output, memo):
        flat = output.reshape(-1, self.shape.width).astype(jnp.float32)
        self.log("square", jnp.square(flat))
        self.add_loss(1e-2 * jnp.square(flat))
        terms = jnp.exp(flat - flat.max())
        shares = terms / terms.sum(axis=-1, keepdims=True)
        update = jnp.sqrt(1 - self.decay[...] ** 2) * shares[:, self.order] * jax.lax.rsqrt(1 + self.square[...])
        if self.is_training():
            update = update * jax.random.uniform(self.clock.key(index), minval=0.5)
        return carry + update.reshape(carry.shape).astype(carry.dtype)

    def after_update(self, logged):
        self.square[...] = logged["square"].mean()


class CannotRunHere(Plain):
    """It stands for a kernel that only an accelerator has."""

    def write(self, index, carry, output, memo):
        kernel = jax.ffi.ffi_call("only_on_an_accelerator", jax.ShapeDtypeStruct(carry.shape, carry.dtype))
        return kernel(carry, output)


class NeedsItsSizes(Plain):
    """It trains, but only at a context that is a multiple of 3."""

    def write(self, index, carry, output, memo):
        return carry + output.reshape(len(output), -1, 3, self.shape.width).reshape(output.shape)


for scheme in [Plain, *Plain.__subclasses__()]:
    register_scheme(scheme.__name__, scheme)
