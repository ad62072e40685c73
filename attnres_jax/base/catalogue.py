"""The one list of built-in residual schemes.

It names their classes without importing them, so that the analysis can know the schemes without loading JAX.
Add a new scheme at the end: its position decides its colour in figures.
"""

from typing import NamedTuple


class CatalogueEntry(NamedTuple):
    """What is known of a scheme before its code is loaded."""

    home: str
    """Its module in `attnres_jax.residuals` and its class, as `module:Class`."""

    display_name: str


BUILT_IN_SCHEMES = {
    "prenorm": CatalogueEntry("single_state:PreNorm", "PreNorm"),
    "block": CatalogueEntry("attnres:BlockAttnRes", "Block AttnRes"),
    "full": CatalogueEntry("attnres:FullAttnRes", "Full AttnRes"),
    "mhc_lite": CatalogueEntry("hyper:MHCLite", "mHC-lite"),
    "mhc": CatalogueEntry("hyper:MHC", "mHC"),
    "hc": CatalogueEntry("hyper:HC", "HC"),
    "denseformer": CatalogueEntry("denseformer:DenseFormer", "DenseFormer"),
    "postnorm": CatalogueEntry("single_state:PostNorm", "PostNorm"),
    "deepnorm": CatalogueEntry("single_state:DeepNorm", "DeepNorm"),
    "rezero": CatalogueEntry("single_state:ReZero", "ReZero"),
    "layerscale": CatalogueEntry("single_state:LayerScale", "LayerScale"),
    "highway": CatalogueEntry("single_state:Highway", "Highway"),
    "mrla": CatalogueEntry("mrla:CausalMRLA", "Causal MRLA"),
    "gated_residual": CatalogueEntry("gated_residual:GatedResidual", "Gated Residual"),
    "identity_hc": CatalogueEntry("identity_hc:IdentityHC", "Identity HC"),
    "muddformer": CatalogueEntry("muddformer:MUDDFormer", "MUDDFormer"),
    "shortcuts": CatalogueEntry("shortcuts:Shortcuts", "Shortcuts"),
    "sandwich": CatalogueEntry("single_state:Sandwich", "Sandwich"),
    "norm_scaling": CatalogueEntry("single_state:NormScaling", "LayerNorm Scaling"),
    "depth_scaled": CatalogueEntry("single_state:DepthScaled", "Depth-scaled"),
    "delta": CatalogueEntry("delta:Delta", "Delta AttnRes"),
}
