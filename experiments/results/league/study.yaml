# This trains the published runs again, at the values that they had, and tunes nothing:
#   attnres sweep study.yaml --out DIR
format: 1
name: league
description: |
  Question: how do all the built-in schemes rank in one deep model?
  Answer: each variant's paired gap in loss to PreNorm, with an interval that holds for all 22 at once. It is called
  better or worse only if that interval excludes 0; the order among the others is not a finding. Beside the gap stand
  its FLOPs and its sensitivity to the rate, which the gap does not charge for. Whichever of `depth_scaled` and
  `shortcuts` has the lower mean loss becomes the strong baseline of `modern`.
  Design: a dense model of 16 transformer blocks on the bytes of Python's standard library, with Muon and eight paired
  seeds. Every scheme gets equally many trials, for its rate and for each setting that it declares as sensitive.
  Hardware and cost: 2 CPU cores, an estimated 4 hours.
base:
  model: {blocks: 16, width: 16, heads: 2}
  train: {tokens_per_param: 8.0}
  optimizer: {name: muon}
sizes:
  16x16: {}
variants:
  prenorm:
    residual: {scheme: prenorm}
    optimizer: {lr: 0.08}
  block:
    residual: {scheme: block}
    optimizer:
      lr: 0.04
      queries: {lr_scale: 0.3}
  full:
    residual: {scheme: full}
    optimizer:
      lr: 0.04
      queries: {lr_scale: 0.3}
  mhc_lite:
    residual: {scheme: mhc_lite}
    optimizer: {lr: 0.04}
  mhc:
    residual: {scheme: mhc}
    optimizer: {lr: 0.04}
  hc:
    residual: {scheme: hc}
    optimizer: {lr: 0.04}
  denseformer:
    residual: {scheme: denseformer}
    optimizer: {lr: 0.08}
  postnorm:
    residual: {scheme: postnorm}
    optimizer: {lr: 0.0025}
  deepnorm:
    residual: {scheme: deepnorm}
    optimizer: {lr: 0.02828}
  rezero:
    residual: {scheme: rezero}
    optimizer: {lr: 0.02829}
  layerscale:
    residual: {scheme: layerscale, init: 0.03}
    optimizer: {lr: 0.04}
  highway:
    residual: {scheme: highway, total_gate: 0.5}
    optimizer: {lr: 0.08}
  mrla:
    residual: {scheme: mrla}
    optimizer: {lr: 0.05657}
  gated_residual:
    residual: {scheme: gated_residual}
    optimizer: {lr: 0.16}
  identity_hc:
    residual: {scheme: identity_hc}
    optimizer: {lr: 0.04757}
  muddformer:
    residual: {scheme: muddformer, mixing_norms: true}
    optimizer: {lr: 0.04}
  shortcuts:
    residual: {scheme: shortcuts, unet: false}
    optimizer: {lr: 0.08}
  sandwich:
    residual: {scheme: sandwich}
    optimizer: {lr: 0.05657}
  norm_scaling:
    residual: {scheme: norm_scaling}
    optimizer: {lr: 0.1345}
  depth_scaled:
    residual: {scheme: depth_scaled, base_blocks: 1.0}
    optimizer: {lr: 0.08}
  delta:
    residual: {scheme: delta}
    optimizer:
      lr: 0.08
      queries: {lr_scale: 1.0}
  block_inkling:
    residual: {scheme: block, value_norm: true, score_scale: true, split_queries: true}
    optimizer:
      lr: 0.08
      queries: {lr_scale: 0.3}
  block_sliced_keys:
    residual: {scheme: block, key_share: 0.25}
    optimizer:
      lr: 0.04
      queries: {lr_scale: 1.0}
seeds: [21, 22, 23, 24, 25, 26, 27, 28]
baseline: prenorm
report: ablation
jobs: auto
published:
  fingerprints:
    corpus: [9f6c00ea225d2ac9]
    tokenizer: [0312dec405d7d151]
    packing: [898e189d49e90766]
    eval_set: [31a60e811e6e03d9]
  versions:
    python: [3.12.1]
    attnres-jax: [0.2.0]
    jax: [0.12.1]
    flax: [0.12.12]
    optax: [0.2.9]
  identities: [41021447fd06, 901b0157a207, 266c10dda510, 20c2b61cd686, 65f68d2aef1b, c02b731f3409, 9d38ba4fc253, 8d12974f4c41, 7783bbe6eb0c, aebde7924f8f, 911e8ba26855, b27d8998c6b3, 10328390615f, 5050ae921859, 5e7e01b56508, 24d20f46626c, afffed52c6f4, 73b66bbe3427, fd2091437e27, 538b5b5d4640, 3a63bb850fbd, fd19a432de3f, 80ca589cf1dd, 0172c13e3a1f, fb3e59936c80, 050281f2599d, 275d7612214c, a529c0a85b2c, caf896d7e1b9, 3f28c88532a5, 3229e477650e, db27ea619715, 677ea46ee2be, fa00e52277bb, ea8f88e7b341, dc56f4e7d47d, 640844f8989d, aad1f8d6344c, 10490cfd1faf, 03c1937a2335, 747f8cc0f35b, 631a0c3b0609, 71e0c5a9ab0d, 20e83a77e4d7, 29f5d781b9a2, bf08e70bd520, 9785c5a06087, d9ea9965ca61, fe1c9350b2d9, 9e693ea7e4e7, 95688fd37f5e, 2911a7d33b93, 1aafaffae67b, 9c337c78e859, 9de7566cb51f, f1d149baa587, e2007eb2251d, cafb3cfc2526, 5489981f3b1d, 37386527f54f, 0d5582b63f5d, 3637330dfddf, b4ea3c3cf081, aea6925a2aa3, 9958eef99882, f65a853df7f3, 76a291d43779, 2b3ffdc0e971, 26036a495e10, 26175543bf07, d86b6c417a81, f8f607ea7ed6, f913ea81269d, 5fd1cb84b777, 1c7d831dba3f, 97c86625cfee, c1de4a3dbe85, 8fea034be0f2, 83598b4cfdc5, ee4282996409, 68d6e35ac9b9, 6e64402adb66, beb37de1bf0b, c44173f481ce, bb9312650c92, 116014615ed2, 3505ca38cd48, eaaeff1d4502, 64b440c66af1, f99dde60e6dc, e27af7e53203, 3dd249603045, 684400e26a9b, 59f27f3cdd18, c689a41bf2bf, 124a28ae6588, f692d1cdef59, 302970931de3, a2cb64fd9dbb, 980b5f51e220, 5cced7afb217, 342a16915c69, 832e4066cde7, e2389ab3c17a, 8c28037484f2, 5279886953b9, 069b7c5e2854, 4d388da3eef5, 5de7f357f0e4, ca9c44ecb1c3, ba2b1a1654ed, 0cdc5a33c0e3, 50a001c6f410, b87ea5ad9cfe, d0a80f7a4240, 0d3b3a1a3a2e, e9e7aeafef81, 7313ef0a95b3, 51fed12de49d, f7ccd9f0319a, 59a07bd5a5fe, 1a9126b40c70, e95f4e1bba68, 53c9b4cb9c19, 6231168e0c2c, 95f6bbb3e3ac, 98a16e7e3c0e, 0af638e9aceb, fac9301e395b, aadea3c119de, 4a23f0218719, ec9ea8fc9d8b, 42ea09356b09, 17759dc8a92e, e06292f087ba, 5009941de55d, e0113d30d1e1, 4e64f05bbfca, b185334240da, 7be498b5a1a7, 5ea78f6b78d0, 2f18889d2056, 8123e430e630, e5045807ad98, b8539af32600, e43217715f59, bc91f7eb2e43, 4a11b5cda524, 2431468ac5f6, 628a856db89a, 4332d657c193, cd24771067ce, c2b279ab4b24, 15503cf86576, 2858c8ad254f, 3b13543f8809, 200d1aea5e53, cb0d556679a0, dd3931ebab4a, 8abfe3ce54e9, ecb755029b20, 1b63ab4b998d, a6a48c172cc2, 9d74a595b594, af4dd46e0622, 198bb0d15601, 0fdf438aa42b, 8794f857e99c, 37768ebeccbe, c9987000dda8, 8c9fea82563b, 7192c1276570, e1dcbe06f98d, 459178364dda, ddcf7a80b9d4, e83803b1c4fc, 05d7caec10a6, 31096ab8d8cf, 7bac498661fa, 72745c0bb815, e0912bd83e34, 626813a2da67, d73eaf02ded6, 366a46e8384a]
