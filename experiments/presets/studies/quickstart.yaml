name: quickstart
description: |
  Five sizes of PreNorm, Block and Full on the bytes of Python's standard library, with one seed.
  Its models are shallow, 3 or 4 transformer blocks, and train for 117 to 1,106 steps. So it shows how the tool works,
  and not whether AttnRes pays.
  Hardware and cost: 2 CPU cores, under 5 minutes.
base:
  data: {context: 32, eval_tokens: 65536}
  train: {batch: 16, tokens_per_param: 6}
  # The `depth` study chose this scale most often in shallow models. It was not tuned at these settings.
  optimizer: {name: muon, queries: {lr_scale: 0.03}}
  residual: {sublayers_per_block: 2}
  checkpoint: {every: 250}
# Each rate has the lowest mean loss over the three variants, at a seed that is not reported. All three also tried half
# and twice that rate. This tunes each variant by itself:
#   attnres sweep quickstart --out out/tuned --set 'tuning={protocol: equal, lrs: [0.02, 0.04, 0.08]}'
sizes:
  3x16: {model: {blocks: 3, width: 16, heads: 2}, optimizer: {lr: 0.08}}
  3x24: {model: {blocks: 3, width: 24, heads: 2}, optimizer: {lr: 0.04}}
  4x28: {model: {blocks: 4, width: 28, heads: 2}, optimizer: {lr: 0.04}}
  4x36: {model: {blocks: 4, width: 36, heads: 2}, optimizer: {lr: 0.02}}
  4x44: {model: {blocks: 4, width: 44, heads: 2}, optimizer: {lr: 0.02}}
variants: [prenorm, block, full]
jobs: auto
