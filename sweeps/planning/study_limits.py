"""The limits on a study. They lie far above real use, and turn a slip of the keyboard into a quick message."""

from attnres_jax.base.errors import UserError

# Of a study file, a run file or one `--set`. Bytes and values are counted with every alias written out.
MAX_FILE_BYTES = 2**20
MAX_VALUES = 50_000
MAX_NESTING = 32

MAX_SEEDS = 1_000
# Sizes times variants, where each budget or horizon counts as a size.
MAX_CELLS = 2_000
MAX_RUNS = 20_000
# Before any grid has grown.
MAX_TRIALS = 20_000
MAX_TUNED_KEYS = 20
MAX_GRID_VALUES = 100

# Of one run.
MAX_BLOCKS = 1_024
MAX_FLOPS = 1e30


def check_limit(count: int, limit: int, what: str, remedy: str) -> None:
    """Raises a `UserError` if there are more of `what` than `limit`."""
    if count > limit:
        raise UserError(f"{count:,} {what} are more than the limit of {limit:,}. {remedy}")
