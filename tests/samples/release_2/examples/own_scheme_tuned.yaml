# A fair comparison of the scheme in own_scheme.py with PreNorm and Block AttnRes, small enough for 2 CPU cores.
#   attnres plan examples/own_scheme_tuned.yaml
#   attnres sweep examples/own_scheme_tuned.yaml --out out/own
base:
  plugins: [own_scheme.py]  # Relative to this file.
  model: {heads: 2}
  data: {context: 32, eval_tokens: 32768}
  train: {batch: 16, tokens_per_param: 6}
sizes:  # One size gives gaps in loss. Three or more also give scaling laws and compute multipliers.
  4x24: {model: {blocks: 4, width: 24}}
variants: [prenorm, block, embedding_skip]
seeds: [0, 1, 2, 3]
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.01, 0.02, 0.04]
  settings:  # Each goes to the variants that have it.
    optimizer.queries.lr_scale: [0.01, 0.1, 1]
    residual.init: [0, 0.5, 1]
jobs: auto
