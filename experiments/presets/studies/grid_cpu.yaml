name: grid_cpu
description: |
  The depth and width grid, 3 x 3, on dense models and the bytes of Python's standard library.
  The LR is shared and not tuned, and the depth queries train at a tenth of it.
  Models this small say little about the paper's scale.
  Hardware and cost: 2 CPU cores, under 20 minutes.
base:
  model: {head_dim: 4}
  train: {flops: 8e10}
  optimizer: {lr: 0.02, queries: {lr_scale: 0.1}}
# Named by width and heads per block. The MLP's width keeps each at 30,000 parameters.
sizes:
  d3_h0.5: {model: {blocks: 6, heads: 3, width: 18, mlp_width: 77}}
  d3_h1: {model: {blocks: 6, heads: 6, width: 18, mlp_width: 61}}
  d3_h1.5: {model: {blocks: 6, heads: 9, width: 18, mlp_width: 45}}
  d6_h0.5: {model: {blocks: 4, heads: 2, width: 24, mlp_width: 94}}
  d6_h1: {model: {blocks: 4, heads: 4, width: 24, mlp_width: 83}}
  d6_h1.5: {model: {blocks: 4, heads: 6, width: 24, mlp_width: 72}}
  d16_h0.5: {model: {blocks: 2, heads: 1, width: 32, mlp_width: 151}}
  d16_h1: {model: {blocks: 2, heads: 2, width: 32, mlp_width: 146}}
  d16_h1.5: {model: {blocks: 2, heads: 3, width: 32, mlp_width: 140}}
variants: [prenorm, block]
report: grid
jobs: auto
