name: league_gpu
description: |
  The question and the answer of `league`, for one node of GPUs: every built-in scheme in a dense model of 16 transformer
  blocks and 20 tokens per parameter. Every variant gets equally many trials.
  Hardware and cost: 8 H100s, not run. For the hours, give `attnres plan` the options `--devices 8 --chip h100`.
  Needs a token store in ./corpus with at least 0.7B tokens:
    attnres prepare FILES... --out corpus --tokenizer openai-community/gpt2
base:
  model: {head_dim: 64, vocab_size: 50304, dtype: bfloat16}
  data: {corpus: corpus, context: 1024, eval_tokens: 8388608}
  train: {batch: 128, tokens_per_param: 20}
  optimizer: {name: muon, warmup: 0.05}
sizes:
  16x384: {model: {blocks: 16, width: 384, heads: 6}}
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
seeds: [11, 12, 13, 14, 15, 16, 17, 18]
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.002, 0.004, 0.008]
  settings:
    optimizer.queries.lr_scale: [0.03, 0.1, 0.3]
    residual.base_blocks: [2, 4, 8]
    residual.init: [0.03, 0.1, 0.3]
    residual.unet: [false, true]
report: ablation
jobs: auto
