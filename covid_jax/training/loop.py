"""The training loop that all tasks share, with its checkpoint policy, weight averaging and preemption handling."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

from covid_jax import backend, distributed
from covid_jax.backend import PyTree
from covid_jax.errors import SignalInterrupt
from covid_jax.runs.checkpoints import BestCheckpointWriter, CheckpointWriter, list_checkpoints, load_latest_checkpoint
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.validation import ValidationResult
from covid_jax.training.fine_tuning import BaselineGate
from covid_jax.training.input_pipeline import BatchLoader, TrainingSet
from covid_jax.training.metrics_logger import MetricsLogger, check_finite
from covid_jax.training.progress import Progress
from covid_jax.training.tasks.task import Task

log = logging.getLogger(__name__)
AVERAGE_INTERVAL = 8  # steps; an update reads and writes every weight, which costs a third of an Adam update
SYNC_INTERVAL = 8  # steps; sharing the clock and the stop signal among processes costs a round trip
LOSS_LOG_COUNT = 200  # points of a loss curve
_incremental_update = jax.jit(optax.incremental_update, donate_argnums=1)


class TrainingSpec(NamedTuple):
    task: Task
    data: TrainingSet
    validate: Callable[[PyTree], ValidationResult]  # takes the network's variables
    warm_start: Callable[[PyTree], PyTree] | None = None  # maps initialized variables to pretrained ones
    gate: BaselineGate | None = None  # fine-tuning only


def fit(config: ConfigDict, spec: TrainingSpec, run: RunDirectory, batch_size: int, started: float) -> Progress:
    """Trains from the latest checkpoint in `run`, or from step 0, to the run length in `config.train`.

    `batch_size` is global. `started` is the `time.monotonic()` from which `train.minutes` counts. On SIGTERM or SIGINT,
    saves a checkpoint and raises `SignalInterrupt`.
    """
    loader = BatchLoader(spec.data, config.seed, batch_size)
    state, progress = _restore_or_initialize(config, spec, run, loader.create_dummy_batch())
    if progress.fraction >= 1:
        return progress

    def train_step(state: PyTree, cache: PyTree, inputs: PyTree, seed: Array, step: Array, fraction: Array) -> PyTree:
        data_key, task_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
        return spec.task.train_step(state, loader.build_batch(cache, inputs, data_key), task_key, fraction)

    jitted_step = backend.jit(train_step, donate_argnums=0, out_shardings=distributed.get_shardings()[0])
    cache = loader.device_cache  # filled here, so that it does not count as waiting for the first batch
    with (
        _defer_signals() as signals,
        closing(MetricsLogger(run, progress)) as logger,
        CheckpointPolicy(config.train, run, progress, logger) as policy,
        closing(loader.iterate_inputs(progress.step)) as input_iterator,
    ):
        clock = SharedClock(progress, started, signals)
        if spec.gate and not progress.step:
            policy.record_validation(state["task"]["model"], spec.gate.validate_baseline())
        while progress.fraction < 1 and not clock.stop_signal:
            request_time, inputs = time.monotonic(), next(input_iterator)
            if logger.is_device_idle:
                progress.waited += time.monotonic() - request_time
            fraction = progress.fraction
            scalars = np.uint32(config.seed), np.uint32(progress.step), np.float32(fraction)  # traced, not constants
            state["task"], losses = jitted_step(state["task"], cache, inputs, *scalars)
            progress.step, progress.validation = progress.step + 1, None
            _update_weight_average(state, progress.step, config.train.average)
            logger.add_losses(losses)
            clock.record_step()

            should_validate = policy.is_validation_due(fraction)
            should_save = should_validate or clock.stop_signal or policy.is_save_due()
            if should_save or progress.has_crossed_interval(fraction, LOSS_LOG_COUNT):
                logger.log_losses()
            if should_save:
                check_finite(state, progress.step)
                if should_validate:
                    variables = state.get("average", state["task"]["model"])
                    policy.record_validation(variables, spec.validate(variables), spec.gate)
                    clock.record_validation()
                policy.save_state(state)
        policy.wait()
        clock.sync_stop_state()  # includes a signal that arrived during the last save
    if clock.stop_signal:
        message = f"Stopped and saved at step {progress.step}. The same command resumes."
        raise SignalInterrupt(clock.stop_signal, message)
    log.info(f"{progress.waited / progress.seconds:.1%} of the time was spent waiting for data.")
    return progress


class CheckpointPolicy(ExitStack):
    """Decides when to validate and save, and writes the latest, best and kept checkpoints. Closes them on exit."""

    def __init__(self, config: ConfigDict, run: RunDirectory, progress: Progress, logger: MetricsLogger) -> None:
        super().__init__()
        self._config, self._progress, self._logger = config, progress, logger
        self._last_save_seconds = progress.seconds
        self._latest = self.enter_context(closing(CheckpointWriter(run.latest_checkpoints, keep=2)))
        self._best = self.enter_context(closing(BestCheckpointWriter(run.best_checkpoints)))
        if config.keep_weights:
            self._kept = self.enter_context(closing(CheckpointWriter(run.kept_checkpoints, keep=None)))

    def is_validation_due(self, previous_fraction: float) -> bool:
        """With `train.minutes`, skips intermediate validations that would bring their total above 10% of the time."""
        progress, minutes = self._progress, self._config.minutes
        total_seconds = progress.validation_seconds * (len(progress.validations) + 2)  # with this one and the last
        is_within_budget = progress.fraction >= 1 or not minutes or total_seconds < 0.1 * 60 * minutes
        return is_within_budget and progress.has_crossed_interval(previous_fraction, self._config.validations)

    def is_save_due(self) -> bool:
        is_overdue = self._progress.seconds - self._last_save_seconds > 60 * self._config.checkpoint_minutes
        return is_overdue or self._progress.step % self._config.checkpoint_steps == 0

    def record_validation(self, variables: PyTree, result: ValidationResult, gate: BaselineGate | None = None) -> None:
        """Logs `result`, and saves `variables` as the best checkpoint if they pass `gate` and improve the score."""
        result, is_eligible = gate.compare_with_baseline(variables, result) if gate else (result, True)
        result = replace(result, step=self._progress.step)
        self._progress.validation = asdict(result)
        self._logger.log_validation(result.score)
        if self._config.keep_weights:
            self._kept.save(result.step, variables, asdict(result))
            self._kept.wait()
        if is_eligible:
            self._best.save_if_best(variables, result)

    def save_state(self, state: PyTree) -> None:
        self._latest.save(self._progress.step, state, asdict(self._progress))
        self._last_save_seconds = self._progress.seconds

    def wait(self) -> None:
        self._latest.wait()


class SharedClock:
    """Advances `progress` by the maximum elapsed time over all processes, so that they validate and stop together."""

    def __init__(self, progress: Progress, started: float, signals: list[int]) -> None:
        self._progress, self._signals = progress, signals
        self._start_time, self._first_step = started - progress.seconds, progress.step + 1
        self.stop_signal = 0  # the number of a signal that any process had received at the last synchronization

    def sync_stop_state(self) -> float:
        """Updates `stop_signal` and returns the elapsed seconds. All processes must call it together."""
        local_state = np.array([time.monotonic() - self._start_time, max(self._signals, default=0)])
        seconds, stop_signal = distributed.all_gather(local_state).max(axis=0)
        self.stop_signal = int(stop_signal)
        return float(seconds)

    def record_step(self) -> None:
        step_index = self._progress.step - self._first_step
        should_sync = jax.process_count() == 1 or step_index % SYNC_INTERVAL == 0
        seconds = self.sync_stop_state() if should_sync else self._progress.seconds
        if step_index == 0:
            self._progress.record_startup(seconds)
        self._progress.advance_clock(seconds)

    def record_validation(self) -> None:
        previous_seconds = self._progress.seconds
        self._progress.advance_clock(self.sync_stop_state(), is_training=False)
        self._progress.validation_seconds = self._progress.seconds - previous_seconds


def _restore_or_initialize(
    config: ConfigDict, spec: TrainingSpec, run: RunDirectory, dummy_batch: PyTree
) -> tuple[PyTree, Progress]:
    """Returns the replicated state, with the keys "task" and, if `train.average` is set, "average"."""
    replicated, key = distributed.get_shardings()[0], backend.make_init_key(config.seed)

    def init_state(key: Array) -> PyTree:
        state = {"task": spec.task.init(key, dummy_batch)}
        return state | {"average": state["task"]["model"]} if config.train.average else state

    if list_checkpoints(run.latest_checkpoints):
        shapes = jax.eval_shape(init_state, key)
        abstract_state = jax.tree.map(lambda leaf: leaf.update(sharding=replicated, weak_type=False), shapes)
        state, metadata = load_latest_checkpoint(run.latest_checkpoints, abstract_state)
        del metadata["format"]
        progress = Progress(**metadata)
        progress.set_length(config.train.steps, config.train.minutes)
        log.info(f"resumed from step {progress.step}")
        return state, progress
    state = backend.jit(init_state, out_shardings=replicated)(key)
    if spec.warm_start:
        state["task"]["model"] = jax.device_put(spec.warm_start(jax.device_get(state["task"]["model"])), replicated)
    return state, Progress(config.train.steps, config.train.minutes)


def _update_weight_average(state: PyTree, step: int, window_fraction: float) -> None:
    """Updates `state["average"]` in place: a moving average whose time constant is `window_fraction * step` steps."""
    window_steps = window_fraction * step
    if window_steps and (step % AVERAGE_INTERVAL == 0 or window_steps < AVERAGE_INTERVAL):
        step_size = min(AVERAGE_INTERVAL / window_steps, 1.0)
        state["average"] = _incremental_update(state["task"]["model"], state["average"], step_size)


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Appends SIGTERM and SIGINT to the yielded list, so that the loop can save a checkpoint between two steps."""
    received: list[int] = []
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
