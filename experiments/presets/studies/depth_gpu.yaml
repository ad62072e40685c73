name: depth_gpu
description: |
  The questions and the answers of `depth`, for one node of GPUs: five dense shapes of 50M parameters and 1B tokens.
  Every variant gets equally many trials at every shape. The embedding and the head are not among those parameters, and
  are larger in the wider shapes.
  Hardware and cost: 8 H100s, not run. For the hours, give `attnres plan` the options `--devices 8 --chip h100`.
  Needs a token store in ./corpus with at least 1.1B tokens:
    attnres prepare FILES... --out corpus --tokenizer openai-community/gpt2
base:
  model: {head_dim: 64, vocab_size: 50304, dtype: bfloat16}
  data: {corpus: corpus, context: 1024, eval_tokens: 8388608}
  train: {batch: 128, steps: 7680}
  optimizer: {name: muon, warmup: 0.05}
sizes:  # The MLP's width evens out the parameters.
  2x1408: {model: {blocks: 2, width: 1408, heads: 22, mlp_width: 4080}}
  4x1024: {model: {blocks: 4, width: 1024, heads: 16, mlp_width: 2728}}
  8x704: {model: {blocks: 8, width: 704, heads: 11, mlp_width: 2040}}
  16x512: {model: {blocks: 16, width: 512, heads: 8, mlp_width: 1368}}
  32x384: {model: {blocks: 32, width: 384, heads: 6, mlp_width: 856}}
variants: [prenorm, block, full]
seeds: [11, 12, 13, 14]
tuning:
  protocol: equal
  equal_trials: true
  lrs: [0.001, 0.002, 0.004]
  settings:
    optimizer.queries.lr_scale: [0.03, 0.1, 0.3]
report: depth
jobs: auto
