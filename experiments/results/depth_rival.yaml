name: depth_rival
description: |
  A follow-up to `depth`, designed after its result and the league's were known.
  Question: does AttnRes still help in deep models if the baseline is Depth-scaled, which led the league?
  Answer: that of `depth`, by the same rules, with these runs merged into its tables as the baseline.
  Design: its shapes, seeds and grid of rates. The scale is tuned around the value that won in the league.
base:
  model: {heads: 2}
  data: {context: 64}
  train: {batch: 16, steps: 800}
  optimizer: {name: muon}
sizes:
  2x64: {model: {blocks: 2, width: 64, mlp_width: 174}}
  4x44: {model: {blocks: 4, width: 44, mlp_width: 130}}
  8x32: {model: {blocks: 8, width: 32, mlp_width: 87}}
  16x24: {model: {blocks: 16, width: 24, mlp_width: 54}}
  32x16: {model: {blocks: 32, width: 16, mlp_width: 43}}
variants: [depth_scaled]
seeds: [11, 12, 13, 14, 15, 16]
tuning:
  protocol: equal
  lrs: [0.015, 0.03, 0.06]
  settings:
    residual.base_blocks: [0.5, 1, 2]
report: depth
jobs: auto
