name: block_size
description: |
  The paper's Figure 6: loss against sublayers per block on the 436M model.
  The paper does not say how it trains the depth queries. Assumed: AdamW at the main rate, without weight decay.
  Hardware and cost: 8 GPUs of 80 GB, not run. For the hours, give `attnres plan` the options `--devices 8 --chip h100`.
  Needs a token store in ./corpus, with a vocabulary of at most 163,840 and at least 88B tokens:
    attnres prepare FILES... --out corpus --tokenizer NAME
base:
  # Assumed, as the paper does not say: 256 experts, Muon, and the shares of warm-up and final LR.
  model: {backbone: kimi_linear, vocab_size: 163840, dtype: bfloat16, remat: true, norm_eps: 1e-5}
  data: {corpus: corpus, context: 8192, eval_tokens: 33554432}
  optimizer: {name: muon, qk_clip: 100, warmup: 0.02, queries: {lr_scale: 1}}
  checkpoint: {every: 250}
sizes:
  436M:
    model: {blocks: 16, heads: 16, width: 1168, mlp_width: 528}
    train: {tokens: 87.9e9, batch: 384}
    optimizer: {lr: 2.20e-3}
variants:
  prenorm:
  full:
  block_2: {residual: {scheme: block, sublayers_per_block: 2}}
  block_4: {residual: {scheme: block, sublayers_per_block: 4}}
  block_8: {residual: {scheme: block, sublayers_per_block: 8}}
  block_16: {residual: {scheme: block, sublayers_per_block: 16}}
  block_32: {residual: {scheme: block, sublayers_per_block: 32}}
report: block_size
jobs: auto
