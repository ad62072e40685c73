name: grid
description: |
  The paper's Figure 7: 5 x 5 shapes at 6.5e19 FLOPs and about 2.3e8 activated parameters.
  The paper does not say how it trains the depth queries. Assumed: AdamW at the main rate, without weight decay.
  Hardware and cost: 8 GPUs of 80 GB, not run. For the hours, give `attnres plan` the options `--devices 8 --chip h100`.
  Needs a token store in ./corpus, with a vocabulary of at most 163,840 and at least 30B tokens:
    attnres prepare FILES... --out corpus --tokenizer NAME
base:
  # Assumed, as the paper does not say: 256 experts, Muon, and the shares of warm-up and final LR.
  model: {backbone: kimi_linear, vocab_size: 163840, dtype: bfloat16, remat: true, norm_eps: 1e-5}
  data: {corpus: corpus, context: 8192, eval_tokens: 33554432}
  optimizer: {name: muon, qk_clip: 100, warmup: 0.02, lr: 2.8e-3, queries: {lr_scale: 1}}
  checkpoint: {every: 250}
  train: {flops: 6.5e19, batch: 256}  # LR and batch are those of Table 2's 241M model.
# Named by width and heads per block. The paper gives only those ratios; these are near whole shapes.
sizes:
  d15_h0.3: {model: {blocks: 34, heads: 10, width: 528, mlp_width: 240}}
  d15_h0.4: {model: {blocks: 33, heads: 13, width: 496, mlp_width: 224}}
  d15_h0.5: {model: {blocks: 32, heads: 16, width: 464, mlp_width: 208}}
  d15_h0.6: {model: {blocks: 30, heads: 18, width: 464, mlp_width: 208}}
  d15_h0.7: {model: {blocks: 29, heads: 20, width: 448, mlp_width: 200}}
  d30_h0.3: {model: {blocks: 24, heads: 7, width: 720, mlp_width: 320}}
  d30_h0.4: {model: {blocks: 23, heads: 9, width: 704, mlp_width: 320}}
  d30_h0.5: {model: {blocks: 22, heads: 11, width: 688, mlp_width: 312}}
  d30_h0.6: {model: {blocks: 22, heads: 13, width: 656, mlp_width: 296}}
  d30_h0.7: {model: {blocks: 21, heads: 15, width: 656, mlp_width: 296}}
  d45_h0.3: {model: {blocks: 19, heads: 6, width: 848, mlp_width: 384}}
  d45_h0.4: {model: {blocks: 19, heads: 8, width: 816, mlp_width: 368}}
  d45_h0.5: {model: {blocks: 18, heads: 9, width: 832, mlp_width: 376}}
  d45_h0.6: {model: {blocks: 18, heads: 11, width: 800, mlp_width: 360}}
  d45_h0.7: {model: {blocks: 17, heads: 12, width: 800, mlp_width: 360}}
  d60_h0.3: {model: {blocks: 16, heads: 5, width: 960, mlp_width: 432}}
  d60_h0.4: {model: {blocks: 16, heads: 6, width: 944, mlp_width: 424}}
  d60_h0.5: {model: {blocks: 16, heads: 8, width: 912, mlp_width: 408}}
  d60_h0.6: {model: {blocks: 15, heads: 9, width: 928, mlp_width: 416}}
  d60_h0.7: {model: {blocks: 15, heads: 10, width: 912, mlp_width: 408}}
  d75_h0.3: {model: {blocks: 14, heads: 4, width: 1056, mlp_width: 472}}
  d75_h0.4: {model: {blocks: 14, heads: 6, width: 1024, mlp_width: 464}}
  d75_h0.5: {model: {blocks: 14, heads: 7, width: 1008, mlp_width: 456}}
  d75_h0.6: {model: {blocks: 13, heads: 8, width: 1024, mlp_width: 464}}
  d75_h0.7: {model: {blocks: 13, heads: 9, width: 1008, mlp_width: 456}}
variants: [prenorm, block]
report: grid
jobs: auto
