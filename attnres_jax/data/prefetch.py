"""Reading batches ahead of their use, which hides the round trips to a bucket or a shared file system.

Grain's iterators read ahead too, but do not tell whether the next batch is ready. A run needs that, to tell the time
in which its devices wait for data from the time in which they train.
"""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Iterable
from typing import Self

_THREADS = 8
_BATCHES_AHEAD = 16


class Prefetcher[Key, Batch]:
    """Iterates over `read(key)` for each key, in order. An error is raised when its batch's turn comes."""

    def __init__(self, read: Callable[[Key], Batch], keys: Iterable[Key]) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, thread_name_prefix="prefetch")
        self._unstarted = (self._threads.submit(read, key) for key in keys)
        self._started = collections.deque(itertools.islice(self._unstarted, _BATCHES_AHEAD))

    @property
    def is_ready(self) -> bool:
        """Whether the next batch can be had without waiting."""
        return not self._started or self._started[0].done()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if not self._started:
            raise StopIteration
        self._started.extend(itertools.islice(self._unstarted, 1))
        return self._started.popleft().result()

    def close(self) -> None:
        """Drops the batches that were not taken. It does not wait for a read that is under way."""
        self._threads.shutdown(wait=False, cancel_futures=True)
