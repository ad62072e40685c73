name: gpu
description: |
  Five dense sizes of PreNorm, Block and Full, with the LR tuned on PreNorm at the three smallest.
  Hardware and cost, estimated and not run: one H100; 8.6e18 FLOPs, or 16 hours at 150 TFLOP/s.
  Needs a token store in ./corpus with at least 1.7B tokens:
    attnres prepare FILES... --out corpus --tokenizer openai-community/gpt2
base:
  model: {head_dim: 64, vocab_size: 50304, dtype: bfloat16}
  data: {corpus: corpus, context: 1024, eval_tokens: 8388608}
  train: {batch: 64, accumulate: 2, tokens_per_param: 20}
  optimizer: {warmup: 0.05}
sizes:
  11M: {model: {blocks: 6, width: 384, heads: 6}}
  19M: {model: {blocks: 8, width: 448, heads: 7}}
  31M: {model: {blocks: 10, width: 512, heads: 8}}
  54M: {model: {blocks: 11, width: 640, heads: 10}}
  85M: {model: {blocks: 12, width: 768, heads: 12}}
variants: [prenorm, block, full]
tuning: {protocol: baseline, lrs: [0.001, 0.002, 0.004, 0.008], sizes: [11M, 19M, 31M]}
