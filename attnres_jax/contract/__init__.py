"""The contract that a residual scheme, a sublayer or an optimizer must keep, as checks that run on any.

parts.py            all that a run takes from its plugins
sublayers.py        the checks of a sublayer
optimizers.py       those of an optimizer. The other files are about schemes.
suite.py            which checks there are, and which of them run before training
report.py           what a check reports
source_lines.py     where in the scheme's source a finding points
harness.py          the scheme between stand-in sublayers, with random parameters
structure.py        what tracing alone shows: attributes, shapes, dtypes and FLOPs
leaks.py            whether a token's result depends on other tokens
passes.py           gradients, and whether every way to run the scheme gives the same result
"""

from attnres_jax.contract.parts import check_part, quick_check
from attnres_jax.contract.suite import check_scheme

__all__ = ["check_part", "check_scheme", "quick_check"]
