name: ladder_gpu
description: |
  The question and the answer of `ladder`, for one node of GPUs: five dense sizes of 12 to 17 transformer blocks.
  Every variant gets equally many trials at the smallest size. Width scaling carries them up, and the rate is checked
  at 14x512.
  Hardware and cost: 8 H100s, not run. For the hours, give `attnres plan` the options `--devices 8 --chip h100`.
  Needs a token store in ./corpus with at least 2.5B tokens:
    attnres prepare FILES... --out corpus --tokenizer openai-community/gpt2
base:
  model: {head_dim: 64, vocab_size: 50304, dtype: bfloat16}
  data: {corpus: corpus, context: 1024, eval_tokens: 8388608}
  train: {batch: 128, tokens_per_param: 20}
  optimizer: {name: muon, warmup: 0.05, base_width: 384}
sizes:
  12x384: {model: {blocks: 12, width: 384, heads: 6}}
  13x448: {model: {blocks: 13, width: 448, heads: 7}}
  14x512: {model: {blocks: 14, width: 512, heads: 8}}
  16x640: {model: {blocks: 16, width: 640, heads: 10}}
  17x768: {model: {blocks: 17, width: 768, heads: 12}}
variants:
  prenorm:
  block:
  full:
  mhc_lite:
  block_at_main_rate: {residual.scheme: block, optimizer.queries.lr_scale: 1}
seeds: [11, 12, 13, 14]
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.002, 0.004, 0.008]
  settings:
    optimizer.queries.lr_scale: [0.03, 0.1, 0.3]
    optimizer.weight_decay: [0.03, 0.1, 0.3]
  sizes: [12x384]
  length_exponent: 0.3
  check_size: 14x512
jobs: auto
