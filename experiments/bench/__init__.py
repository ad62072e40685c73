"""What residual schemes cost, against PreNorm in the same run."""

BASELINE = "prenorm"
SHAPE = {
    "model": {"blocks": 16, "width": 512, "heads": 8, "vocab_size": 257},
    "data": {"context": 256},
    "train": {"batch": 4, "steps": 1},
}
