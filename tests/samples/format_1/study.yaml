format: 1
name: sample
base:
  model: {blocks: 1, width: 8, heads: 1}
  data: {corpus: store, context: 16}
  train: {batch: 4}
  optimizer: {lr: 3e-2}
  logging: {every: 50}
sizes:
  short: {train: {steps: 10}}
  medium: {train: {steps: 30}}
  long: {train: {steps: 90}}
variants: [prenorm, block]
