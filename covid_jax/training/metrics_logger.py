"""Logs losses and validation scores to the progress bar or the log, to TensorBoard and to the run's `Progress`."""

import logging
import time

import jax
import numpy as np
from tensorboardX import SummaryWriter
from tqdm import tqdm

from covid_jax import distributed
from covid_jax.backend import PyTree
from covid_jax.errors import UserError
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.training.progress import Progress
from covid_jax.training.tasks.task import Losses

log = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 60.0  # between status lines, where there is no progress bar
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining{postfix}"


def check_finite(tree: PyTree, step: int) -> None:
    """Raises a `UserError` on NaN or infinity. Uses NumPy: XLA would compile for minutes over HRNet's many arrays."""
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree)):
        raise UserError(
            f"Training diverged (NaN or infinity) by step {step}. The last finite checkpoint, if any, is kept. "
            "Try a lower learning rate, optimizer.rate, in a new --workdir."
        )


class MetricsLogger:
    def __init__(self, run: RunDirectory, progress: Progress) -> None:
        is_primary = distributed.is_primary_process()
        self._progress = progress
        self._pending_losses: list[Losses] = []
        self._writer = SummaryWriter(str(run.tensorboard_logs), purge_step=progress.step + 1, write_to_disk=is_primary)
        disable = None if is_primary else True  # None shows the bar on a terminal only
        self._bar = tqdm(total=1.0, initial=progress.fraction, bar_format=BAR_FORMAT, smoothing=0.05, disable=disable)
        self._should_log_status = is_primary and self._bar.disable
        self._last_status: tuple[float, float] | None = None  # (time.monotonic(), progress.fraction)

    def add_losses(self, losses: Losses) -> None:
        """Buffers `losses` on the device. Blocks on the previous step: the clock stays accurate and the device busy."""
        jax.block_until_ready(self._pending_losses[-1:])
        self._pending_losses.append(losses)
        self._bar.set_postfix_str(f"step {self._progress.step}", refresh=False)
        self._bar.update(self._progress.fraction - self._bar.n)
        if self._should_log_status:
            self._log_status_if_due()

    @property
    def is_device_idle(self) -> bool:
        """True if the device has completed every dispatched step."""
        return all(loss.is_ready() for loss in jax.tree.leaves(self._pending_losses[-1:]))

    def log_losses(self) -> None:
        """Transfers the buffered losses to the host, checks that they are finite, and logs their means."""
        means, self._pending_losses = self._average_pending_losses(), []
        check_finite(means, self._progress.step)
        self._progress.losses.append({"step": self._progress.step} | means)
        for name, value in means.items():
            self._writer.add_scalar(f"loss/{name}", value, self._progress.step)

    def log_validation(self, score: float) -> None:
        progress = self._progress
        progress.validations.append({"step": progress.step, "seconds": progress.seconds, "score": score})
        self._writer.add_scalar("validation/score", score, progress.step)
        self._writer.flush()
        self._bar.clear()
        position = f"{progress.fraction:.0%}, {progress.seconds / 60:.1f} min"
        log.info(f"step {progress.step} ({position}): validation score {score:.3f}")

    def close(self) -> None:
        self._bar.close()
        self._writer.close()

    def _average_pending_losses(self) -> dict[str, float]:
        history = jax.device_get(self._pending_losses)
        return {name: float(np.mean([losses[name] for losses in history])) for name in history[0]}

    def _log_status_if_due(self) -> None:
        """Logs the step, the losses, and the time left at the rate since the previous line or the first step."""
        progress, now = self._progress, time.monotonic()
        last_time, last_fraction = self._last_status = self._last_status or (now, progress.fraction)
        if now - last_time < LOG_INTERVAL_SECONDS or progress.fraction <= last_fraction:
            return
        self._last_status = now, progress.fraction
        seconds_left = (now - last_time) * (1 - progress.fraction) / (progress.fraction - last_fraction)
        losses = ", ".join(f"{name} {value:.4g}" for name, value in self._average_pending_losses().items())
        log.info(f"step {progress.step} ({progress.fraction:.0%}, {seconds_left / 60:.1f} min left): losses {losses}")
