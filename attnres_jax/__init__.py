"""Attention Residuals and their rivals, in JAX.

The names in `__all__` are the public interface. `ResidualStack` joins your own sublayers by any residual scheme, and
`depth_attention` is the bare operator of Attention Residuals. `load` opens a trained run. The other names serve to
write a scheme, a sublayer or an optimizer of your own. The built-in schemes and their settings are among them as bases
to build on.

They load on first use, so that reading a run's records does not import JAX.
"""

import importlib
from typing import Any

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES

# The module that defines each public name.
_HOMES = {
    "load": "inference.loading",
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
    "Sublayer": "layers.sublayer",
    "SublayerShape": "layers.sublayer",
    "Linear": "nn.linear",
    "register_sublayer": "layers.sublayer",
    "register_optimizer": "training.optimizer",
    "depth_attention": "residuals.depth_attention",
    "BlockSettings": "residuals.attnres",
    "FullSettings": "residuals.attnres",
    "HyperSettings": "residuals.hyper",
    "LiteSettings": "residuals.hyper",
    "LayerScaleSettings": "residuals.single_state",
    "HighwaySettings": "residuals.single_state",
    "DepthScaledSettings": "residuals.single_state",
    "MRLASettings": "residuals.mrla",
    "GatedResidualSettings": "residuals.gated_residual",
    "MUDDFormerSettings": "residuals.muddformer",
    "ShortcutsSettings": "residuals.shortcuts",
}
for _entry in BUILT_IN_SCHEMES.values():
    _module, _class_name = _entry.home.split(":")
    _HOMES[_class_name] = f"residuals.{_module}"
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return getattr(home, name)
