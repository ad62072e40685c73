"""What transformers computes. It runs in an environment of its own, as PyTorch is no dependency of ours.

    python in_transformers.py FOLDER

It saves a random Qwen3, Llama and Mistral there. Then it loads each model in the folder, and writes its logits.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.inkling2 import modeling_inkling2

SMALL = {
    "vocab_size": 300,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(**SMALL, use_sliding_window=True, sliding_window=5, max_window_layers=2),
    "llama": transformers.LlamaConfig(
        **SMALL, tie_word_embeddings=True, rope_parameters={"rope_type": "llama3", "rope_theta": 50.0, **LLAMA_3}
    ),
    "mistral": transformers.MistralConfig(**SMALL, sliding_window=7, hidden_act="gelu"),
}


def save_random_models(folder):
    for name, config in CONFIGS.items():
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.normal_(mean=parameter.ndim == 1, std=0.3)
        model.to(torch.bfloat16 if name == "llama" else torch.float32).save_pretrained(
            folder / name, max_shard_size="40KB"
        )


def save_inkling_2(folder):
    config = transformers.Inkling2TextConfig(hidden_size=8)
    config._attn_implementation = "eager"
    attention = modeling_inkling2.Inkling2BlockAttentionResidual(config, num_queries=3).eval()
    attention.query.normal_(std=2)
    sources = torch.randn(2, 5, 3, 8) * torch.tensor([0.1, 1, 10])[:, None]
    mixes = torch.stack(attention(sources[..., :-1, :], sources[..., -1, :]))
    np.savez(folder / "inkling2.npz", queries=attention.query.numpy(), sources=sources.numpy(), mixes=mixes.numpy())


def main(folder):
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    save_random_models(folder)
    save_inkling_2(folder)
    text = (folder / "text.txt").read_text()
    for source in sorted(path.parent for path in folder.glob("*/config.json")):
        is_attnres = source.name.startswith("attnres")
        model, notes = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=is_attnres, output_loading_info=True
        )
        assert not any(notes.values()), notes
        tokens = list(text.encode())
        if (source / "tokenizer.json").exists():
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=is_attnres)
            tokens = [tokenizer.eos_token_id, *tokenizer(text).input_ids]
        ids = torch.tensor([tokens])
        generated = model.generate(ids[:, :4], max_new_tokens=6, do_sample=False, eos_token_id=None, pad_token_id=0)
        found = {"class": type(model).__name__, "tokens": tokens, "generated": generated[0].tolist()}
        (folder / f"{source.name}.json").write_text(json.dumps(found))
        np.save(folder / f"{source.name}.npy", model(ids).logits[0].numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
