"""Rounding whole numbers, for sizes that must fit tiles, chunks and batches."""


def ceil_div(count: int, divisor: int) -> int:
    """Returns `count / divisor` rounded up, exactly for integers of any size."""
    return (count + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def next_power_of_two(count: int) -> int:
    """Returns the smallest power of two that is at least `count`, which must be positive."""
    return 1 << (count - 1).bit_length()
