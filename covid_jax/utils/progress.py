"""Progress reporting for long loops."""

import logging
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from covid_jax.utils.concurrency import Item

log = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 10.0


def track_progress(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yields the `total` `items` with a progress bar on a terminal, or with periodic log lines elsewhere."""
    bar, last_log_time = tqdm(items, description, total, leave=False, disable=None), time.monotonic()
    for count, item in enumerate(bar, start=1):
        if bar.disable and time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            log.info(f"{description}: {count:,} of {total:,}")
            last_log_time = time.monotonic()
        yield item
