name: block_size_cpu
description: |
  The block-size sweep on a dense model and the bytes of Python's standard library.
  Every variant gets equally many trials, for its rate and for that of its depth queries if it has any.
  Models this small say little about the paper's scale.
  Hardware and cost, estimated: 2 CPU cores, about 20 minutes.
base:
  train: {tokens_per_param: 12}
  optimizer: {lr: 0.02, queries: {lr_scale: 0.1}}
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
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.01, 0.02, 0.04]
  settings:
    optimizer.queries.lr_scale: [0.01, 0.1, 1]
  max_extensions: 1
jobs: auto
