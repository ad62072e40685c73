# attnres train tiny --out out/tiny
# Any CPU, a few seconds of steps. For trying settings, not for results.
model: {blocks: 8, width: 32, heads: 4, kv_heads: 2}
data: {context: 32, eval_tokens: 8192}
train: {batch: 16, steps: 60}
optimizer: {lr: 1e-2}
checkpoint: {every: 20}
