"""The validation score and tuned post-processing parameters that are stored with weights. Field names are JSON keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from covid_jax.runs import migrations


@dataclass(frozen=True)
class PostprocessParams:
    """The parameters that turn one target's probability map into a binary mask."""

    threshold: float = 127 / 255  # a multiple of 1/255, as probabilities are quantized to uint8
    speck: int = 0  # connected components of up to this many pixels, at the network's resolution, are removed
    sweep: Sequence[Sequence[float]] = ()  # (threshold, validation Dice) for each candidate
    speck_ml: float = 0.0  # in a volume, connected components below this size in mL are removed too

    @property
    def threshold_uint8(self) -> int:
        return round(255 * self.threshold)


@dataclass(frozen=True)
class ValidationResult:
    score: float  # higher is better
    step: int = 0
    cuts: Mapping[str, PostprocessParams] = field(default_factory=dict)  # by name, for each trained target

    @classmethod
    def from_dict(cls, stored: migrations.JsonDict, version: int) -> "ValidationResult":
        stored = migrations.migrate_validation(stored, version)
        params = {name: PostprocessParams(**values) for name, values in stored["cuts"].items()}
        return cls(stored["score"], stored["step"], params)
