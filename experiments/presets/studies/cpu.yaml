name: cpu
description: |
  Five sizes of PreNorm, Block, Full and mHC-lite on the bytes of Python's standard library, with three paired seeds.
  Every variant's learning rate is tuned at every size, on one grid. A fifth variant gives Block the baseline's rate.
  Hardware and cost: 2 CPU cores, about an hour.
base:
  model: {blocks: 4, heads: 2}
  data: {context: 64, eval_tokens: 65536}
  train: {batch: 16, tokens_per_param: 12}
  residual: {sublayers_per_block: 2}
  optimizer: {queries: {lr_scale: 1}}  # The main rate, as in the paper.
sizes:
  4x12: {model: {width: 12}}
  4x16: {model: {width: 16}}
  4x24: {model: {width: 24}}
  4x32: {model: {width: 32}}
  4x48: {model: {width: 48}}
variants:
  prenorm:
  block:
  full:
  mhc_lite:
  block_at_baseline_lr: {residual: {scheme: block}}
seeds: [0, 1, 2]
tuning:
  protocol: equal
  lrs: [0.005, 0.01, 0.02]
  max_extensions: 5
  borrow: {block_at_baseline_lr: prenorm}
