"""The position of a run in its schedule, measured in steps or in wall-clock time, and its metric history."""

import math
from dataclasses import dataclass, field

from covid_jax.runs.migrations import JsonDict


@dataclass
class Progress:
    """Stored as the metadata of each training checkpoint, so the field names are JSON keys."""

    steps: int | None  # the run length: exactly one of `steps` and `minutes` is set
    minutes: float | None
    step: int = 0  # completed steps
    seconds: float = 0.0  # elapsed, over all resumptions
    fraction: float = 0.0  # of the schedule, from 0 to 1
    validation_seconds: float = 0.0  # duration of the last validation, which is reserved for the final one
    waited: float = 0.0  # seconds spent waiting for batches that arrived when the device was idle
    overrun: float = 0.0  # seconds that a slow startup added to `minutes`
    validation: JsonDict | None = None  # the ValidationResult of `step`, if it was validated
    losses: list[dict[str, float]] = field(default_factory=list)
    validations: list[dict[str, float]] = field(default_factory=list)

    def set_length(self, steps: int | None, minutes: float | None) -> None:
        if (steps, minutes) != (self.steps, self.minutes):
            self.steps, self.minutes = steps, minutes
            self.fraction = min(self.step / steps if steps else self.seconds / (60 * (minutes or 0)), 1)

    def record_startup(self, seconds: float) -> None:
        """Advances the clock past loading and compilation, which may use at most half of the remaining `minutes`."""
        if self.minutes:
            remaining = 60 * self.minutes + self.overrun - self.seconds
            self.overrun += max(seconds - self.seconds - remaining / 2, 0)
        self.advance_clock(seconds, is_training=False)

    def advance_clock(self, seconds: float, *, is_training: bool = True) -> None:
        """Sets the elapsed `seconds`. Time outside training compresses the remaining schedule, and skips none of it."""
        remaining = 60 * (self.minutes or math.inf) + self.overrun - self.validation_seconds - self.seconds
        duration, self.seconds = seconds - self.seconds, seconds
        if is_training and self.steps:
            self.fraction = min(self.step / self.steps, 1)
        elif is_training:
            self.fraction = 1 if duration >= remaining else self.fraction + (1 - self.fraction) * duration / remaining

    def has_crossed_interval(self, previous_fraction: float, interval_count: int) -> bool:
        """Returns True if one of `interval_count` equal intervals of the run has ended since `previous_fraction`."""
        return int(self.fraction * interval_count) > int(previous_fraction * interval_count)
