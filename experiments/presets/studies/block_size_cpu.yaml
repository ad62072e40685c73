name: block_size_cpu
description: |
  The block-size sweep on a dense model and the bytes of Python's standard library.
  The LR is shared and not tuned, and models this small say little about the paper's scale.
  Hardware and cost: 2 CPU cores, under 20 minutes.
base:
  train: {tokens_per_param: 12}
  optimizer: {lr: 0.02}
sizes:
  8x16: {model: {blocks: 8, width: 16, heads: 2}}
seeds: [0, 1]
variants:
  prenorm:
  full:
  block_2: {residual: {scheme: block, sublayers_per_block: 2}}
  block_4: {residual: {scheme: block, sublayers_per_block: 4}}
  block_8: {residual: {scheme: block, sublayers_per_block: 8}}
  block_16: {residual: {scheme: block, sublayers_per_block: 16}}
report: block_size
