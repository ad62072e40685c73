"""Attention Residuals and their rivals, in JAX.

The names in `__all__` are the public interface. `ResidualStack` joins your own sublayers by any residual scheme, and
`depth_attention` is the bare operator of Attention Residuals. The other names serve to write a scheme of your own.

They load on first use, so that reading a run's records does not import JAX.
"""

import importlib
from typing import Any

# The module that defines each public name.
_HOMES = {
    "ResidualStack": "residuals.drop_in",
    "Scheme": "residuals.scheme",
    "StackShape": "residuals.scheme",
    "AttentionInputs": "residuals.scheme",
    "SourceWeights": "residuals.scheme",
    "Clock": "residuals.clock",
    "Settings": "base.settings",
    "UserError": "base.errors",
    "declare": "nn.params",
    "register_scheme": "residuals.registry",
    "depth_attention": "residuals.depth_attention",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return getattr(home, name)
