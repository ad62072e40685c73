name: paper
description: |
  The paper's Table 2: five sizes of Kimi Linear with PreNorm, Block, Full and mHC-lite.
  The paper does not say how it trains the depth queries. Assumed: AdamW at the main rate, without weight decay.
  Hardware and cost: 8 GPUs of 80 GB, not run. For the hours, give `attnres plan` the options `--devices 8 --chip h100`.
  Needs a token store in ./corpus, with a vocabulary of at most 163,840 and at least 119B tokens:
    attnres prepare FILES... --out corpus --tokenizer NAME
base:
  # Assumed, as the paper does not say: 256 experts, Muon, and the shares of warm-up and final LR.
  model: {backbone: kimi_linear, vocab_size: 163840, dtype: bfloat16, remat: true, norm_eps: 1e-5}
  data: {corpus: corpus, context: 8192, eval_tokens: 33554432}
  optimizer: {name: muon, qk_clip: 100, warmup: 0.02, queries: {lr_scale: 1}}
  checkpoint: {every: 250}
sizes:
  194M:
    model: {blocks: 12, heads: 12, width: 896, mlp_width: 400}
    train: {tokens: 38.7e9, batch: 192}
    optimizer: {lr: 2.99e-3}
  241M:
    model: {blocks: 13, heads: 13, width: 960, mlp_width: 432}
    train: {tokens: 45.4e9, batch: 256}
    optimizer: {lr: 2.80e-3}
  296M:
    model: {blocks: 14, heads: 14, width: 1024, mlp_width: 464}
    train: {tokens: 62.1e9, batch: 320}
    optimizer: {lr: 2.50e-3}
  436M:
    model: {blocks: 16, heads: 16, width: 1168, mlp_width: 528}
    train: {tokens: 87.9e9, batch: 384}
    optimizer: {lr: 2.20e-3}
  528M:
    model: {blocks: 17, heads: 17, width: 1264, mlp_width: 560}
    train: {tokens: 119.0e9, batch: 432}
    optimizer: {lr: 2.02e-3}
variants: [prenorm, block, full, mhc_lite]
jobs: auto
