"""The residual path's forward memory traffic per token and sublayer, in units of the width: the paper's, and ours."""

from attnres_jax.residuals.two_phase.loop import group_size, shares_history

SUBLAYERS, BLOCKS = 128, 8
PAPER = {"prenorm": 3.0, "block": 5.5, "full": 24.0, "mhc": 34.0}  # For that shape; mHC with 4 streams.
_ADDITION = 3  # Two rows read and one written.


def table() -> dict[str, dict[str, float | None]]:
    """Ours is counted from the TPU kernels' operands. Our mHC has no kernel, so its traffic is up to the compiler."""
    ours = {"prenorm": _ADDITION, "block": rows_moved(SUBLAYERS, SUBLAYERS // BLOCKS), "full": rows_moved(SUBLAYERS, 1)}
    return {name: {"paper": value, "ours": ours.get(name)} for name, value in PAPER.items()}


def rows_moved(sublayers: int, block_size: int) -> float:
    size, total = group_size(sublayers, block_size, "pallas_tpu"), 0
    for first in range(0, sublayers + 1, size):
        sites, history = range(first, min(first + size, sublayers + 1)), first // block_size + 1
        settled = history if shares_history(history, len(sites)) else 0
        total += settled and settled + len(sites)
        for site in sites:
            merged = -(-site // block_size) + 1 - settled + bool(settled)
            total += merged + 1 if merged > 1 else 0
            total += _ADDITION if site % block_size and site < sublayers else 0
    return total / sublayers
