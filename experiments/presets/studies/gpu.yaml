name: gpu
description: |
  Five dense sizes of PreNorm, Block and Full. Each variant gets equally many trials at the smallest size, for its rate,
  its weight decay and its depth queries' rate. Width scaling carries them up, and the rate is checked at 31M.
  Hardware and cost: one H100, not run. For the hours, give `attnres plan` the options `--devices 1 --chip h100`.
  Needs a token store in ./corpus with at least 1.7B tokens:
    attnres prepare FILES... --out corpus --tokenizer openai-community/gpt2
base:
  model: {head_dim: 64, vocab_size: 50304, dtype: bfloat16}
  data: {corpus: corpus, context: 1024, eval_tokens: 8388608}
  train: {batch: 64, tokens_per_param: 20}
  optimizer: {warmup: 0.05, base_width: 384, queries: {lr_scale: 0.1}}
sizes:
  11M: {model: {blocks: 6, width: 384, heads: 6}}
  19M: {model: {blocks: 8, width: 448, heads: 7}}
  31M: {model: {blocks: 10, width: 512, heads: 8}}
  54M: {model: {blocks: 11, width: 640, heads: 10}}
  85M: {model: {blocks: 12, width: 768, heads: 12}}
variants: [prenorm, block, full]
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.001, 0.002, 0.004, 0.008]
  settings:
    optimizer.queries.lr_scale: [0.03, 0.1, 0.3]
    optimizer.weight_decay: [0.03, 0.1, 0.3]
  sizes: [11M]
  length_exponent: 0.3
  check_size: 31M
jobs: auto
