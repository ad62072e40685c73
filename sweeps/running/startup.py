"""What a command does before its slow imports."""

import atexit
import gc


def spare_the_collector() -> None:
    """Importing and tracing make millions of objects that stay alive. By default Python scans them again and again."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
