# This trains the published runs again, at the values that they had, and tunes nothing:
#   attnres sweep study.yaml --out DIR
# Put or link the data at the paths under data/, or name them with --set. The sweep says if they differ.
format: 1
name: modern
description: |
  Question: does Block's multiplier survive a modern backbone and the best cheap baseline, on English text?
  Answer: Block's pooled multiplier in FLOPs over Depth-scaled, which led the cheap baselines in `league`, with the verdict
  of `attnres fit`, which allows for the four other variants. It survives only if that verdict is `better`. The same
  rule judges Inkling 2's form and MUDDFormer. Secondary are the multipliers over PreNorm, the gaps by size, and both
  sets of multipliers in bits per byte on WordNet, which is scored afterwards and chooses nothing.
  Design: the sizes and lengths of `ladder` with QK-norm, on the bytes of Webster's dictionary, with Muon and four paired
  seeds. Every variant gets equally many trials at 13x20 and 16x28, from which the other sizes take their values.
  With `ladder` as its pilot, `plan` gives it a chance of 80% at a multiplier of 1.3, so a smaller gain may be missed.
  Hardware and cost: 2 CPU cores, an estimated 5 hours. Needs Debian's dict-gcide 0.48.5, less its invalid UTF-8:
    zcat /usr/share/dictd/gcide.dict.dz | iconv -c -f utf-8 -t utf-8 > gcide.txt
base:
  model: {heads: 2, qk_norm: true, vocab_size: 257}
  data: {corpus: data/gcide.txt}
  train: {tokens_per_param: 8.0}
  optimizer: {name: muon}
sizes:
  12x16:
    model: {blocks: 12, width: 16}
  13x20:
    model: {blocks: 13, width: 20}
  14x24:
    model: {blocks: 14, width: 24}
  16x28:
    model: {blocks: 16, width: 28}
  17x32:
    model: {blocks: 17, width: 32}
variants:
  prenorm:
    residual: {scheme: prenorm}
  depth_scaled:
    residual: {scheme: depth_scaled}
  block:
    residual: {scheme: block}
  block_inkling:
    residual: {scheme: block, value_norm: true, score_scale: true, split_queries: true}
  muddformer:
    residual: {scheme: muddformer, mixing_norms: true}
cells:
  12x16:
    prenorm: {optimizer.lr: 0.07418}
    depth_scaled: {residual.base_blocks: 0.5946, optimizer.lr: 0.109}
    block: {optimizer.lr: 0.06458, optimizer.queries.lr_scale: 0.3865}
    block_inkling: {optimizer.lr: 0.0768, optimizer.queries.lr_scale: 0.8318}
    muddformer: {optimizer.lr: 0.07576}
  13x20:
    prenorm: {optimizer.lr: 0.04205}
    depth_scaled: {residual.base_blocks: 1.0, optimizer.lr: 0.05}
    block: {optimizer.lr: 0.025, optimizer.queries.lr_scale: 0.3}
    block_inkling: {optimizer.lr: 0.05, optimizer.queries.lr_scale: 1.0}
    muddformer: {optimizer.lr: 0.03536}
  14x24:
    prenorm: {optimizer.lr: 0.0259}
    depth_scaled: {residual.base_blocks: 0.5946, optimizer.lr: 0.03805}
    block: {optimizer.lr: 0.02255, optimizer.queries.lr_scale: 0.3865}
    block_inkling: {optimizer.lr: 0.02681, optimizer.queries.lr_scale: 0.8318}
    muddformer: {optimizer.lr: 0.02645}
  16x28:
    prenorm: {optimizer.lr: 0.0125}
    depth_scaled: {residual.base_blocks: 2.0, optimizer.lr: 0.025}
    block: {optimizer.lr: 0.0125, optimizer.queries.lr_scale: 1.0}
    block_inkling: {optimizer.lr: 0.0125, optimizer.queries.lr_scale: 1.0}
    muddformer: {optimizer.lr: 0.01487}
  17x32:
    prenorm: {optimizer.lr: 0.01011}
    depth_scaled: {residual.base_blocks: 1.853, optimizer.lr: 0.01486}
    block: {optimizer.lr: 0.008803, optimizer.queries.lr_scale: 0.5559}
    block_inkling: {optimizer.lr: 0.01047, optimizer.queries.lr_scale: 0.8222}
    muddformer: {optimizer.lr: 0.01033}
seeds: [31, 32, 33, 34]
baseline: depth_scaled
report: scaling
jobs: auto
published:
  fingerprints:
    corpus: [66ff3efbb9bd895e]
    tokenizer: [0312dec405d7d151]
    packing: [898e189d49e90766]
    eval_set: [9d1fa232b153a002]
  versions:
    python: [3.12.1]
    attnres-jax: [0.2.0]
    jax: [0.12.1]
    flax: [0.12.12]
    optax: [0.2.9]
  identities: [31c61c18510e, 90115052c5a4, 5997c1a24eac, e8702bb0eef8, 0951cdad3e83, b36167500eb3, d0e308f2e392, e47b2ceacf59, b42b536fd1f6, eb29371e2863, ea93b4577c95, a75b7d417296, 87f65d87a0bc, ec636646ab38, 8c69f200a28f, 62ea355fa92d, 21df34137c1a, f5bb8b2c6873, 16dc3fc71d18, 1a1101f4b8bd, 81cdf92c9bb8, 8429c0cc4c77, 88849737ca7a, f7b9a56af47d, 1b35b2965b05, 2029db5c52f1, d7c2ede226fa, 9c8e25446c90, a4f7d3c33034, e8f9d641fd8e, 2124c7054373, a290d3edffbe, 19a6e64df5aa, bb77c9ae7c1e, 6402b8a6a191, 591ba9b19eb2, 55ee66ba1f3f, efa478476130, 4cafa97dcf88, f32f88963723, f60cde9a0868, 2b49ff66ac8f, c9dbd4f53c7a, 1f8a9b3a3efb, c441be1a0a91, 6dfafb635854, 891908630d56, 31c1e8a6c106, 3bda24962a43, 0c45f84e754b, 2bbb9504bdca, 226d8e1674ec, 790126db32d4, 0c6b34f950fa, 8ba0fc5c757e, a9728f503e3c, 522f90a2c495, d2d7773fa0fd, af2380426679, 13bf87a8904f, e755c3ab9803, 97387e69511b, d7e29263bef6, b9236f4673cd, 0e579ac4da09, 799da9e0cfb8, 7719b0647e7f, 14525ca42a63, 315a46113bd7, 56861d455ddf, 36582502f18c, d89fb8673039, a5c767cf622d, f423d67fc60a, 7825ff33eebb, 5d880fe51ece, 9b54d7b1db0b, 93443b6e82a6, 5624c7677835, cd4694fe48de, 99e282063e81, 33a217391f48, ada4770edcb7, c398c664a6d1, ae79e91e277d, 230278983c2c, caf7ab6d8676, 9b76654badf1, 90678fb9b14d, 953d29f14200, bc2bf3b5ecd6, ef9e126e6f44, 2e3349d37900, a971e64f12c7, 600bf34e7f3d, fc5320c9d28e, 7d8fa4721a90, 9d188b1f7706, 0e789df4521a, ea88f6f9095b]
