name: smoke
description: |
  Checks an installation from end to end. The models are too small for the result to mean anything.
  Hardware and cost: 2 CPU cores, under a minute.
base:
  model: {blocks: 1, heads: 1}
  data: {context: 32, eval_tokens: 8192}
  train: {batch: 16}
  optimizer: {lr: 0.03, queries: {lr_scale: 1}}
sizes:
  1x8: {model: {width: 8}, train: {steps: 20}}
  1x16: {model: {width: 16}, train: {steps: 50}}
  1x32: {model: {width: 32}, train: {steps: 120}}
variants: [prenorm, block]
jobs: auto
