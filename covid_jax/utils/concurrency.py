"""Prefetching on threads, which run in parallel because OpenCV, zlib and NumPy release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_WORKER_COUNT = min(os.cpu_count() or 1, 8)


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int = DEFAULT_WORKER_COUNT
) -> Generator[Result, None, None]:
    """Yields `function(item)` in order, at most `worker_count` items ahead; `Executor.map` would buffer all results."""
    with ThreadPoolExecutor(worker_count) as executor:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
