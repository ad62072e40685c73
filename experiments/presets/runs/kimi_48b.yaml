# The paper's main run: Kimi Linear 48B with Block AttnRes on 1T tokens. Its baseline: --set variant=prenorm
# Hardware and cost: 512 accelerators, not run. For the hours, give `attnres plan` the options `--devices 512`.
# Needs a token store in ./corpus, with a vocabulary of at most 163,840 and at least 1T tokens:
#   attnres prepare FILES... --out corpus --tokenizer NAME
variant: block
size: 48B
residual: {sublayers_per_block: 6}
model:
  backbone: kimi_linear
  blocks: 27
  width: 2304
  heads: 32
  mlp_width: 1024
  vocab_size: 163840
  norm_eps: 1e-5
  dtype: bfloat16
  remat: true
data: {corpus: corpus, context: 4096, eval_tokens: 33554432}
train: {tokens: 1e12, batch: 2048}
# Assumed: the LR, the shares of the schedule, and AdamW at that LR for the depth queries.
optimizer: {name: muon, lr: 1.1e-3, qk_clip: 100, schedule: wsd, warmup: 0.01}
checkpoint: {every: 250, keep: 2}
