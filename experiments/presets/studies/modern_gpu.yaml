# The sizes, lengths and tuning are from this command, in which Full stands for the cost of Inkling 2's form:
#   attnres design --hours 900 --chip h100 --devices 8 --out modern_gpu.yaml \
#     --variant depth_scaled --variant block --variant full --variant muddformer
name: modern_gpu
description: |
  The question and the answer of `modern`, for one node of GPUs: five dense sizes with QK-norm, of 11 to 17 transformer
  blocks and 54M to 481M parameters. Every variant gets equally many trials at the two smallest. Width scaling carries
  them up, and the rate is checked at 15x1216.
  Hardware and cost: 8 H100s, not run. For the hours, give `attnres plan` the options `--devices 8 --chip h100`.
  Needs a token store of English text in ./corpus with at least 10.8B tokens:
    attnres prepare FILES... --out corpus --tokenizer openai-community/gpt2
base:
  model: {head_dim: 64, vocab_size: 50304, dtype: bfloat16, qk_norm: true}
  data: {corpus: corpus, context: 1024, eval_tokens: 8388608}
  train: {tokens_per_param: 22.4}
  optimizer: {name: muon, warmup: 0.05, base_width: 640}
sizes:
  11x640: {model: {blocks: 11, width: 640, heads: 10}, train: {batch: 192}}
  12x768: {model: {blocks: 12, width: 768, heads: 12}, train: {batch: 256}}
  13x960: {model: {blocks: 13, width: 960, heads: 15}, train: {batch: 320}}
  15x1216: {model: {blocks: 15, width: 1216, heads: 19}, train: {batch: 512}}
  17x1536: {model: {blocks: 17, width: 1536, heads: 24}, train: {batch: 768}}
variants:
  prenorm:
  depth_scaled:
  block:
  block_inkling:  # Inkling 2's form.
    residual: {scheme: block, value_norm: true, score_scale: true, split_queries: true}
  muddformer:
baseline: depth_scaled
seeds: [31, 32, 33, 34]
tuning:
  protocol: equal
  lrs: [0.002, 0.004, 0.008]
  sizes: [11x640, 12x768]
  check_size: 15x1216
jobs: auto
