name: quickstart
description: |
  Five sizes of PreNorm, Block and Full on the bytes of Python's standard library.
  Hardware and cost: 2 CPU cores, under 10 minutes.
base:
  data: {context: 64}
  train: {batch: 16, tokens_per_param: 12}
  optimizer: {queries: {lr_scale: 0.1}}  # At the full rate, the depth queries of these models train worse.
  residual: {sublayers_per_block: 2}
  checkpoint: {every: 250}
# Each LR is the best for prenorm alone on a grid of factors of 2, at a seed that is not reported. To redo it:
#   attnres sweep quickstart --out out/tuned --set 'tuning={protocol: baseline, lrs: [0.005, 0.01, 0.02, 0.04]}'
sizes:
  3x16: {model: {blocks: 3, width: 16, heads: 2}, optimizer: {lr: 0.04}}
  3x24: {model: {blocks: 3, width: 24, heads: 2}, optimizer: {lr: 0.04}}
  4x28: {model: {blocks: 4, width: 28, heads: 2}, optimizer: {lr: 0.02}}
  4x36: {model: {blocks: 4, width: 36, heads: 2}, optimizer: {lr: 0.02}}
  4x44: {model: {blocks: 4, width: 44, heads: 2}, optimizer: {lr: 0.01}}
variants: [prenorm, block, full]
jobs: auto
