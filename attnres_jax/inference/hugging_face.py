"""The layout of Llama-style models in Hugging Face's transformers: their `config.json`, and their weights' names.

Importing and exporting both go through this file. Whatever one side cannot hold is refused by name.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from attnres_jax.base.errors import UserError
from attnres_jax.config import ModelConfig, RunConfig
from attnres_jax.config.model import ROTARY
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import parameters
from attnres_jax.residuals.attnres import BlockAttnRes
from attnres_jax.residuals.two_phase.loop import is_plain

# The start of the names of each architecture's classes, by its `model_type`.
ARCHITECTURES = {"llama": "Llama", "mistral": "Mistral", "ministral": "Ministral", "qwen3": "Qwen3"}
# The `model_type` of an export of AttnRes is that of its stock layers, after this.
ATTNRES = "attnres_"
MODELING_FILE = "modeling_attnres.py"

_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu"}
_MIXERS = {"full_attention": "attention", "sliding_attention": "window"}
_SIZES = {
    "blocks": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
}
_ROPE_SCALING = {
    "factor": "factor",
    "original_context": "original_max_position_embeddings",
    "slow_turns": "low_freq_factor",
    "fast_turns": "high_freq_factor",
}
# What transformers takes for a key that a config leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "ministral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28},
}
_NOT_COMPUTED = {
    "attention_bias": "biases in its attention",
    "mlp_bias": "biases in its MLPs",
    "quantization_config": "quantised weights",
    "rope_interleaved": "interleaved rotary channels",
}
_IN_MIXER = {
    **{f"{ours}.weight": f"{ours[0]}_proj.weight" for ours in ("query", "key", "value", "output")},
    **{f"{ours}_norm.gain": f"{ours[0]}_norm.weight" for ours in ("query", "key")},
}


class Place(NamedTuple):
    """Where one of their arrays lies among our weights."""

    path: str
    is_transposed: bool = False

    row: int | None = None
    """It is only this row of ours."""

    def take(self, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns their array, as a view of ours."""
        array = weights[self.path] if self.row is None else weights[self.path][self.row]
        return array.T if self.is_transposed else array


def places(model: Decoder) -> dict[str, Place]:
    """Returns the place of each array of a model that the layout can hold, by their name for it."""
    found = {"model.embed_tokens.weight": Place("embedding")}
    if not model.config.tie_embeddings:
        found["lm_head.weight"] = Place("head.weight")
    for site, sublayer in enumerate(model.sublayers):
        layer = f"model.layers.{site // 2}"
        for path, param in parameters(sublayer).items():
            name = f"mlp.{path.replace('.', '_proj.')}" if site % 2 else f"self_attn.{_IN_MIXER[path]}"
            found[f"{layer}.{name}"] = Place(f"sublayers.{site}.{path}", is_transposed=param.role == "matrix")

    sites = [
        (f"model.layers.{block}.{norm}", f"model.layers.{block}.{mixing}")
        for block in range(model.config.blocks)
        for norm, mixing in (("input_layernorm", "attention_input"), ("post_attention_layernorm", "mlp_input"))
    ]
    of_scheme = parameters(model.residual)
    for site, (norm, mixing) in enumerate([*sites, ("model.norm", "model.norm.input")]):
        found[f"{norm}.weight"] = Place(f"residual.norms.{site}.gain")
        for ours, theirs in (("queries", "query"), ("key_gains", "key_gain")):
            if ours in of_scheme:
                found[f"{mixing}.{theirs}"] = Place(f"residual.{ours}", row=site)
    return found


def settings_from(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns our sections `model` and `residual` for a `config.json`, or refuses what we do not compute."""
    model_type = str(config.get("model_type"))
    stock = model_type.removeprefix(ATTNRES)
    if stock not in ARCHITECTURES:
        raise UserError(f"its model_type is '{model_type}'. We compute {', '.join(ARCHITECTURES)}.")
    if stock == model_type and config.get("auto_map"):
        raise UserError("it has code of its own (auto_map), which we do not run and so cannot match.")
    for key, feature in _NOT_COMPUTED.items():
        if config.get(key):
            raise UserError(f"it has {feature} ({key}), which we do not compute.")
    activation = config.get("hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise UserError(f"its hidden_act is '{activation}'. We compute {' and '.join(_ACTIVATIONS)}.")

    config = _DEFAULTS[stock] | dict(config)
    model = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    model |= {
        "kv_heads": config.get("num_key_value_heads"),
        "head_dim": config.get("head_dim"),
        "activation": _ACTIVATIONS[activation],
        "qk_norm": stock == "qwen3",
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        **_rope_from(config),
        **_windows_from(config, stock),
    }
    if config.get("tie_word_embeddings"):
        model |= {"tie_embeddings": True, "embedding_scale": model["width"] ** -0.5}  # Its rows are used as they are.
    return {"model": model, "residual": {"scheme": "prenorm"} if stock == model_type else config["attnres"]["settings"]}


def config_from(config: RunConfig, model: Decoder, separator: int | None) -> dict[str, Any]:
    """Returns the `config.json` of a run's model, or refuses one that the layout cannot hold."""
    ours = config.model
    _check_can_hold(config, model)
    windows = [ours.window_of(kind) is not None for kind in ours.kinds[::2]]
    stock = "llama"
    if ours.qk_norm:
        stock = "qwen3"
    elif any(windows) or ours.width % ours.heads:  # Llama has no windows, and its heads must divide the width.
        stock = "mistral" if len(set(windows)) == 1 else "ministral"

    vocab_size, _ = model.embedding.shape
    resolved = ours.model_dump() | {"mlp_width": ours.hidden_width, "vocab_size": vocab_size}
    theirs = {key: resolved[own_key] for own_key, key in _SIZES.items()}
    theirs |= {
        "model_type": stock,
        "architectures": [f"{ARCHITECTURES[stock]}ForCausalLM"],
        "num_key_value_heads": ours.kv_heads or ours.heads,
        "head_dim": ours.head_size,
        "hidden_act": next(name for name, own in _ACTIVATIONS.items() if own == ours.activation),
        "rms_norm_eps": ours.norm_eps,
        "rope_theta": ours.rope_base,
        "rope_scaling": _rope_scaling_of(ours),
        "max_position_embeddings": config.data.context,
        "tie_word_embeddings": ours.tie_embeddings,
        "bos_token_id": separator,
        "eos_token_id": separator,
        "dtype": "float32",
    }
    if stock != "llama":
        theirs["sliding_window"] = ours.sliding_window
    if stock in ("qwen3", "ministral"):
        layer_types = ["sliding_attention" if has_window else "full_attention" for has_window in windows]
        theirs |= {"use_sliding_window": any(windows), "layer_types": layer_types}
    if isinstance(model.residual, BlockAttnRes):
        theirs |= _attnres_entries(config, model.residual, stock)
    return theirs


def _check_can_hold(config: RunConfig, model: Decoder) -> None:
    ours = config.model
    strange_kinds = [kind for kind in ours.kinds if kind not in (*ROTARY, "mlp")]
    is_prenorm = config.scheme == "prenorm"
    obstacles = {
        f"the sublayer {next(iter(strange_kinds), '')}": bool(strange_kinds),
        "model.attention_gate": ours.attention_gate,
        f"the activation {ours.activation}": ours.activation not in _ACTIVATIONS.values(),
        f"the scheme {config.scheme}": not is_prenorm and not isinstance(model.residual, BlockAttnRes),
        "a subclass, an ablation or the split queries of AttnRes": not is_prenorm and not is_plain(model.residual),
        "what a plugin patches": config.has_patches,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise UserError(f"The Hugging Face layout cannot hold {obstacle}. Export it without --format hf.")


def _attnres_entries(config: RunConfig, scheme: BlockAttnRes, stock: str) -> dict[str, Any]:
    module = MODELING_FILE.removesuffix(".py")
    return {
        "model_type": ATTNRES + stock,
        "architectures": ["AttnResForCausalLM"],
        "auto_map": {"AutoConfig": f"{module}.AttnResConfig", "AutoModelForCausalLM": f"{module}.AttnResForCausalLM"},
        "attnres": {
            "block_size": scheme.block_size,
            "key_width": scheme.key_width,
            "score_scale": scheme.score_scale,
            "value_norm": scheme.settings.value_norm,
            "settings": {"scheme": config.scheme, **scheme.settings.model_dump(exclude_defaults=True)},
        },
    }


def _rope_from(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise UserError(f"its rotary scaling is '{kind}'. We compute linear and llama3.")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise UserError("it rotates only a part of each head (partial_rotary_factor), which we do not compute.")
    keys = {"default": [], "linear": ["factor"], "llama3": list(_ROPE_SCALING)}[kind]
    return {
        "rope_base": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
        "rope_scaling": {key: rope[_ROPE_SCALING[key]] for key in keys},
    }


def _rope_scaling_of(model: ModelConfig) -> dict[str, Any] | None:
    scaling = model.rope_scaling
    if scaling.factor == 1:
        return None
    if scaling.original_context is None:
        return {"rope_type": "linear", "factor": scaling.factor}
    return {"rope_type": "llama3", **{theirs: getattr(scaling, ours) for ours, theirs in _ROPE_SCALING.items()}}


def _windows_from(config: Mapping[str, Any], stock: str) -> dict[str, Any]:
    is_off = stock == "llama" or (stock == "qwen3" and not config.get("use_sliding_window"))
    window = None if is_off else config["sliding_window"]
    mixers = [
        "window" if block >= config.get("max_window_layers", 0) else "attention"
        for block in range(config["num_hidden_layers"])
    ]
    if config.get("layer_types") and stock != "llama":
        mixers = [_MIXERS[layer_type] for layer_type in config["layer_types"]]
    return {"sliding_window": window, "mixers": mixers} if window is not None and "window" in mixers else {}
