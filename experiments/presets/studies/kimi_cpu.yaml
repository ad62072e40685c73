name: kimi_cpu
description: |
  Three small Kimi Linear models with Muon and QK-Clip, on the bytes of Python's standard library.
  The LR is shared and not tuned, and the depth queries train at a tenth of it.
  Models this small say little about the paper's scale.
  Hardware and cost: 2 CPU cores, under 20 minutes.
base:
  model: {backbone: kimi_linear, blocks: 4, head_dim: 8, kimi: {experts: 8, active_experts: 2, chunk: 16}}
  train: {tokens_per_param: 8}
  optimizer: {name: muon, lr: 0.02, qk_clip: 100, schedule: wsd, queries: {lr_scale: 0.1}}
sizes:
  4x16: {model: {width: 16, heads: 1, mlp_width: 8}}
  4x24: {model: {width: 24, heads: 2, mlp_width: 12}}
  4x32: {model: {width: 32, heads: 2, mlp_width: 16}}
variants: [prenorm, block]
jobs: auto
