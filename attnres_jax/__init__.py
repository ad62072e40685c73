"""Attention Residuals and their rivals, in JAX.

The names in `__all__` are the public interface. They load on first use, so that reading run records
does not import JAX.
"""

import importlib
from typing import Any

_HOMES = {
    "ResidualStack": "residuals.drop_in",
    "Scheme": "residuals.scheme",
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
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
