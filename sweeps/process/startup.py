"""What a command does before its slow imports."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def spare_the_collector() -> None:
    """Makes the garbage collector run rarely, and not at all when the process exits.

    Importing and tracing make millions of objects that stay alive. By default Python scans them again and again.
    """
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
