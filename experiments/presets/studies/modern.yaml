name: modern
description: |
  Question: does Block's multiplier survive a modern backbone and the best cheap baseline, on English text?
  Answer: Block's pooled multiplier in FLOPs over Depth-scaled, which led the cheap baselines in `league`, with the verdict
  of `attnres fit`, which allows for the four other variants. It survives only if that verdict is `better`. The same
  rule judges Inkling 2's form and MUDDFormer. Secondary are the multipliers over PreNorm, the gaps by size, and both
  sets of multipliers in bits per byte on WordNet, which is scored afterwards and chooses nothing.
  Design: the sizes and lengths of `ladder` with QK-norm, on the bytes of Webster's dictionary, with Muon and four paired
  seeds. Every variant gets equally many trials at 13x20 and 16x28, from which the other sizes take their values.
  With `ladder` as its pilot, `plan` gives it a chance of 80% at a multiplier of 1.3, so a smaller gain may be missed.
  Hardware and cost: 2 CPU cores, about 4 hours. Needs Debian's dict-gcide 0.48.5, less its invalid UTF-8:
    zcat /usr/share/dictd/gcide.dict.dz | iconv -c -f utf-8 -t utf-8 > gcide.txt
base:
  model: {heads: 2, qk_norm: true, vocab_size: 257}
  data: {corpus: gcide.txt, context: 64}
  train: {batch: 16, tokens_per_param: 8}
  optimizer: {name: muon}
sizes:
  12x16: {model: {blocks: 12, width: 16}}
  13x20: {model: {blocks: 13, width: 20}}
  14x24: {model: {blocks: 14, width: 24}}
  16x28: {model: {blocks: 16, width: 28}}
  17x32: {model: {blocks: 17, width: 32}}
variants:
  prenorm:
  depth_scaled:
  block:
  block_inkling:  # Inkling 2's form.
    residual: {scheme: block, value_norm: true, score_scale: true, split_queries: true}
  muddformer:
baseline: depth_scaled
seeds: [31, 32, 33, 34]
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.025, 0.05, 0.1]
  settings:
    optimizer.queries.lr_scale: [0.1, 0.3, 1]
    residual.base_blocks: [0.5, 1, 2]
  sizes: [13x20, 16x28]
jobs: auto
