name: ablation_cpu
description: |
  The ablation table on a dense model and the bytes of Python's standard library.
  Every variant gets equally many trials, for its rate and for that of its depth queries if it has any.
  Models this small say little about the paper's scale.
  Hardware and cost, estimated: 2 CPU cores, about half an hour.
base:
  train: {tokens_per_param: 12}
  optimizer: {lr: 0.02, queries: {lr_scale: 0.1}}
sizes:
  4x24: {model: {blocks: 4, width: 24, heads: 2}}
seeds: [0, 1]
variants:
  prenorm:
  denseformer:
  mhc:
  full:
  full_projected_query: {residual: {scheme: full, query: projected}}
  full_input_independent: {residual: {scheme: full, query: none}}
  full_sigmoid: {residual: {scheme: full, activation: sigmoid}}
  full_no_key_norm: {residual: {scheme: full, key_norm: false}}
  full_window: {residual: {scheme: full, window: 2}}
  block: {residual: {sublayers_per_block: 2}}
  block_multi_head: {residual: {scheme: block, sublayers_per_block: 2, heads: 4}}
  block_no_key_norm: {residual: {scheme: block, sublayers_per_block: 2, key_norm: false}}
report: ablation
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.01, 0.02, 0.04]
  settings:
    optimizer.queries.lr_scale: [0.01, 0.1, 1]
  max_extensions: 1
jobs: auto
