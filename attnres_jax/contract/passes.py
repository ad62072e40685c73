"""Whole passes, forward and backward: every parameter has a gradient, and each way to run the scheme gives the same."""

import collections
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, Float

from attnres_jax.contract.harness import Harness, Values
from attnres_jax.contract.report import Finding, SourceLine, failure, warning
from attnres_jax.contract.source_lines import TracedFunction
from attnres_jax.layers.sublayer import Sublayer
from attnres_jax.model.pipeline import make_schedule, run_pipeline
from attnres_jax.model.pipeline_schedule import PipelineSchedule
from attnres_jax.nn.params import bind, declare
from attnres_jax.nn.stats import Stats
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.residuals import extras, tracing
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import Hidden, SublayerInput, three_inputs

# The pipeline has this many stages, if there are enough devices.
STAGES = 2
# Relative to an array's largest entry. Rounding gives about 1e-6.
_TOLERANCE = 1e-3
# Relative to the RMS of the head's input. Rounding to bfloat16 gives about 0.01.
_BFLOAT16_TOLERANCE = 0.2
_FINITE = "Keep divisors and the arguments of roots and logarithms above 0, as by adding shape.eps."
_PURE = "Compute results from the arguments and the parameters alone, and keep nothing between calls."


class _StandIn(Sublayer):
    """A sublayer that treats each token on its own. Its offset shows whether a gradient reaches it."""

    def __init__(self, width: int) -> None:
        self.offset = declare((width,), 0.0, "scalar")

    def __call__(self, x: SublayerInput) -> tuple[Hidden, Stats]:
        query, key, value = three_inputs(x)
        return jnp.sin(0.2 * query - 0.3 * key + value + self.offset[...]).astype(value.dtype), {}


class _Variables(NamedTuple):
    """All that a pass is differentiated by."""

    scheme: Any

    offsets: Any
    """A row for each stand-in."""

    embedding: Any


class _Outcome(NamedTuple):
    hidden: Any
    """The head's input."""

    extras: extras.Extras
    """What the scheme logged and added to the loss."""


class Passes:
    """The checks of whole passes on one harness. They share one plain pass, which the others are compared with."""

    def __init__(self, harness: Harness) -> None:
        self.harness = harness

    def gradients(self) -> Iterator[Finding]:
        """Every parameter of the scheme and every sublayer must get a finite gradient that is not zero."""
        source = self.harness.source
        for draw, weights in (("initial", self.harness.draws.initial), ("random", self.harness.draws.near)):
            if place := self._first_not_finite(self._plain, self._variables(weights)):
                message = f"With {draw} parameters, the result or its gradient is not finite. {_FINITE}"
                yield failure(place, message)
                return

        # A gradient counts if any draw gives one.
        gradients = [self._plain(self._variables(weights))[0] for weights in self.harness.draws]
        reached = jax.tree.map(lambda *draws: np.any(np.abs(draws) > 0, axis=0), *gradients)
        lost = [index for index, row in enumerate(reached.offsets) if not row.any()]
        if lost or not reached.embedding.any():
            what = f"sublayer {lost[0]}" if lost else "the embedding"
            yield failure(
                source.result("write" if lost else "start"),
                f"No gradient reaches {what}, so it would never learn. "
                "Let every output reach the read-out, and not only through stop_gradient.",
            )
        else:
            yield from self._unreached_parameters(reached.scheme)

    def bfloat16(self) -> Iterator[Finding]:
        """A pass in bfloat16 must be finite, and should be near that in float32."""
        variables = self._variables(self.harness.draws.near)
        narrow = variables._replace(embedding=variables.embedding.astype(jnp.bfloat16))
        program = self._program(narrow)
        remedy = "Compute sums of many terms, softmaxes and norms in float32, and cast only their results."
        if place := self._first_not_finite(program, narrow):
            yield failure(place, f"In bfloat16 the result or its gradient is not finite. {remedy}")
            return
        _, found = program(narrow)
        _, expected = self._expected
        error = _rms(found.hidden - expected.hidden) / _rms(expected.hidden)
        if error > _BFLOAT16_TOLERANCE:
            place = self.harness.source.definition("read")
            yield warning(place, f"In bfloat16 the head's input is {error:.0%} away from that in float32. {remedy}")

    def remat(self) -> Iterator[Finding]:
        """Recomputing each site in the backward pass must change nothing."""
        variables = self._variables(self.harness.draws.near)
        if _differ(self._program(variables, remat=True)(variables), self._expected):
            yield failure(self.harness.source.definition("read"), f"With model.remat the result differs. {_PURE}")

    def pipeline(self) -> Iterator[Finding]:
        """Running the sites as the stages of a pipeline must change nothing."""
        config = self.harness.config
        if config.model.blocks < STAGES:
            yield from Passes(self.harness.resized(blocks=STAGES)).pipeline()
            return
        variables = self._variables(self.harness.draws.near)
        stages = min(STAGES, jax.device_count())
        layout = {
            "mesh": config.mesh.model_copy(update={"stage": stages}),
            # With two chunks on each rank, the history passes through the ranks' caches too.
            "pipeline": config.pipeline.model_copy(
                update={"virtual_stages": min(config.model.blocks // stages, 2), "microbatches": stages}
            ),
        }
        schedule = make_schedule(config.model_copy(update=layout), self.harness.scheme)

        # What needs the whole batch is refused in a pipeline, so such a scheme can only be compared in evaluation.
        doubts = list(self.parts())
        yield from (warning(doubt.place, doubt.message) for doubt in doubts)
        training = not doubts
        expected = self._expected if training else self._program(variables, training=False)(variables)
        with jax.set_mesh(make_mesh({"stage": stages}, jax.devices()[:stages])):
            found = self._program(variables, training=training, schedule=schedule)(variables)
        if _differ(found, expected):
            yield failure(
                self.harness.source.definition("read"),
                f"In a pipeline the result differs, as a stage gets only the carry and the sealed carries. {_PURE}",
            )

    def parts(self) -> Iterator[Finding]:
        """Taking the batch in parts, by accumulation or in a pipeline, must change nothing."""
        remedy = "It cannot be trained with train.accumulate or mesh.stage."
        place = self.harness.source.definition("read")
        if tracing.trace_scheme(self.harness.scheme, self.harness.config.data.context).draws_by_row:
            yield failure(place, f"It draws random numbers for each row. {remedy} Draw once for the whole batch.")
            return

        def given(variables: _Variables) -> extras.Extras:
            return self._forward(variables).extras

        variables = self._variables(self.harness.draws.near)
        if not jax.tree.leaves(jax.eval_shape(given, variables)):
            return
        rows = [variables._replace(embedding=row[None]) for row in variables.embedding]
        of_row = TracedFunction(given, rows[0])
        mean_of_rows = jax.tree.map(lambda *values: np.mean(values, axis=0), *(of_row(row) for row in rows))
        if _differ(mean_of_rows, TracedFunction(given, variables)(variables)):
            yield failure(
                place,
                f"What it logs or adds to the loss is not a mean over the rows. {remedy} "
                "Give log and add_loss a value for each token.",
            )

    def _first_not_finite(self, program: TracedFunction, variables: _Variables) -> SourceLine | None:
        """Returns the line from which an infinity or a NaN reaches the results, if one does."""
        leaves = jax.tree.leaves(program(variables))
        spoilt = [position for position, leaf in enumerate(leaves) if not np.isfinite(leaf).all()]
        if not spoilt:
            return None
        # Each is traced to its origin, since one that vanishes again, as a mask's does, is harmless.
        origins: dict[Var, JaxprEqn] = {}
        origin = None
        # The forward pass's results come last, and a fault there spoils the gradient too.
        for equation, array in program.steps(spoilt[-1], variables):
            if not np.isfinite(array).all():
                inherited = (origins[atom] for atom in equation.invars if isinstance(atom, Var) and atom in origins)
                origin = next(inherited, equation)
                origins |= dict.fromkeys(equation.outvars, origin)
        place = None if origin is None else self.harness.source.of_equation(origin)
        return place or self.harness.source.definition("read")

    def _unreached_parameters(self, reached: dict[str, np.ndarray]) -> Iterator[Finding]:
        """One idle member of a list is only a doubt, as the first or the last site often has no use for its own."""
        lists = collections.defaultdict(list)
        for path, param in self.harness.params.items():
            if param.role != "state":
                lists[re.sub(r"\.\d+(?=\.|$)", "", path)].append(path)
        for paths in lists.values():
            idle = [path for path in paths if not reached[path].any()]
            if idle:
                report = failure if idle == paths else warning
                yield report(
                    self.harness.source.assignment(idle[0]),
                    f"'{idle[0]}' gets no gradient, so it never learns, yet it counts as a parameter. Use it outside "
                    'stop_gradient, rounding and comparisons, or delete it, or give it the role "state".',
                )

    @functools.cached_property
    def _plain(self) -> TracedFunction:
        return self._program(self._variables(self.harness.draws.near))

    @functools.cached_property
    def _expected(self) -> tuple[_Variables, _Outcome]:
        return self._plain(self._variables(self.harness.draws.near))

    def _variables(self, weights: Values) -> _Variables:
        embedding, *outputs = self.harness.sources
        return _Variables(weights, np.stack([output[0, 0] for output in outputs]), embedding)

    def _program(self, like: _Variables, **options: Any) -> TracedFunction:
        """Returns the function from variables to their gradient and the outcome. `options` go to `_forward`."""
        direction = self.harness.sources[-1] / self.harness.sources[-1].size ** 0.5

        def loss(variables: _Variables) -> tuple[Float[Array, ""], _Outcome]:
            outcome = self._forward(variables, **options)
            added = 0.0 if outcome.extras.loss is None else outcome.extras.loss
            return jnp.sum(outcome.hidden * direction) + added, outcome

        return TracedFunction(jax.grad(loss, has_aux=True), like)

    def _forward(
        self,
        variables: _Variables,
        training: bool = True,
        remat: bool = False,
        schedule: PipelineSchedule | None = None,
    ) -> _Outcome:
        scheme = bind(self.harness.scheme, variables.scheme)
        embedding = variables.embedding
        stand_in = _StandIn(embedding.shape[-1])
        sublayers = [bind(stand_in, {"offset": offset}) for offset in jnp.unstack(variables.offsets)]

        def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            return sublayers[index](jax.tree.map(lambda way: way.astype(embedding.dtype), x))

        if schedule is None:
            hidden, stats = run_depth(scheme, branch, embedding, remat, "auto", training=training)
        else:
            hidden, stats = run_pipeline(schedule, scheme, sublayers, embedding, remat, "auto", training)
        return _Outcome(hidden.astype(jnp.float32), extras.collect(stats))


def _differ(found: Any, expected: Any) -> bool:
    """Compares two trees array by array. A gradient that cancels to rounding noise is held to the others' size."""
    floor = _TOLERANCE * max(np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(expected))
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        scale = max(np.abs(theirs).max(initial=0), floor)
        if not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * scale):
            return True
    return False


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array))))
