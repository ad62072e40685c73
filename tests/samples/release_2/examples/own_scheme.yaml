# attnres sweep examples/own_scheme.yaml --out out/own_scheme
base:
  plugins: [own_scheme.py]
  train: {steps: 100}
  optimizer: {lr: 0.02}
sizes:
  small: {model: {blocks: 2, width: 16, heads: 2}}
variants:
  prenorm:
  embedding_skip: {residual: {init: 0.1}}
report: ablation
