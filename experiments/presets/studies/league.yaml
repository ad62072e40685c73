name: league
description: |
  Question: how do all the built-in schemes rank in one deep model?
  Answer: each variant's paired gap in loss to PreNorm, with an interval that holds for all 22 at once. It is called
  better or worse only if that interval excludes 0; the order among the others is not a finding. Beside the gap stand
  its FLOPs and its sensitivity to the rate, which the gap does not charge for. Whichever of `depth_scaled` and
  `shortcuts` has the lower mean loss becomes the strong baseline of `modern`.
  Design: a dense model of 16 transformer blocks on the bytes of Python's standard library, with Muon and eight paired
  seeds. Every scheme gets equally many trials, for its rate and for each setting that it declares as sensitive.
  Hardware and cost: 2 CPU cores, about 4 hours.
base:
  model: {heads: 2}
  data: {context: 64}
  train: {batch: 16, tokens_per_param: 8}
  optimizer: {name: muon}
sizes:
  16x16: {model: {blocks: 16, width: 16}}
variants:
  prenorm:
  block:
  full:
  mhc_lite:
  mhc:
  hc:
  denseformer:
  postnorm:
  deepnorm:
  rezero:
  layerscale:
  highway:
  mrla:
  gated_residual:
  identity_hc:
  muddformer:
  shortcuts:
  sandwich:
  norm_scaling:
  depth_scaled:
  delta:
  block_inkling:  # Inkling 2's form.
    residual: {scheme: block, value_norm: true, score_scale: true, split_queries: true}
  block_sliced_keys:
    residual: {scheme: block, key_share: 0.25}
seeds: [21, 22, 23, 24, 25, 26, 27, 28]
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.02, 0.04, 0.08]
  settings:
    optimizer.queries.lr_scale: [0.1, 0.3, 1]
    residual.base_blocks: [0.5, 1, 2]
    residual.init: [0.03, 0.1, 0.3]
    residual.unet: [false, true]
report: ablation
jobs: auto
