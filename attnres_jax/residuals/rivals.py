"""The import paths `attnres_jax.residuals.rivals.*`, which the plugin copies in stored runs may use.

A stored copy cannot be edited, since its hash is part of the run's identity. New code imports from `attnres_jax`.
"""

import sys

from attnres_jax.nn import fusion
from attnres_jax.residuals import delta, gated_residual, identity_hc, muddformer, shortcuts
from attnres_jax.residuals import single_state as rescaled

__all__ = ["delta", "fusion", "gated_residual", "identity_hc", "muddformer", "rescaled", "shortcuts"]

for _name in __all__:
    sys.modules[f"{__name__}.{_name}"] = globals()[_name]
