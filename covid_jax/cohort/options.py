"""The options that a case is computed with. They accumulate: a call adds to those that the case's record holds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from covid_jax.ct.geometry import HeaderOverrides

OVERRIDE_NAMES = tuple(item.name for item in fields(HeaderOverrides))
RESET_VALUE = "header"  # as the value of an override, removes the stored one


@dataclass(frozen=True)
class CaseOptions:
    """Everything other than the scan, the segmenter and the user's corrections that determines a case's files."""

    header_overrides: dict[str, str] = field(default_factory=dict)  # from `normalize_overrides`
    outputs: list[str] = field(default_factory=list)  # the sorted flags of optional files, such as "dicom_seg"
    mask_hashes: dict[str, str] = field(default_factory=dict)  # of the external masks, by mask name
    lesion_values: str = ""
    classifier_id: str = ""

    def merge(self, newer: "CaseOptions") -> "CaseOptions":
        """Returns these options with those that `newer` sets. The result contains no `RESET_VALUE`."""
        overrides = self.header_overrides | newer.header_overrides
        return CaseOptions(
            {name: value for name, value in overrides.items() if value != RESET_VALUE},
            sorted({*self.outputs, *newer.outputs}),
            self.mask_hashes | newer.mask_hashes,
            newer.lesion_values or self.lesion_values,
            newer.classifier_id or self.classifier_id,
        )

    def parse_overrides(self) -> HeaderOverrides:
        return HeaderOverrides.parse(**self.header_overrides)

    def format_overrides(self) -> str:
        """Returns the header overrides as text, such as "orientation=LPS spacing=0.7,0.7,5"."""
        return " ".join(f"{name}={value}" for name, value in sorted(self.header_overrides.items()))


@dataclass(frozen=True)
class PredictOptions:
    """The arguments of `predict` and `measure` other than inputs and models."""

    case_options: CaseOptions = field(default_factory=CaseOptions)
    ids: bool = False
    redo: bool = False


def select_outputs(**flags: bool) -> list[str]:
    """Returns the names of the true `flags`, for `CaseOptions.outputs`."""
    return sorted(name for name, is_set in flags.items() if is_set)


def normalize_overrides(values: Mapping[str, Any]) -> dict[str, str]:
    """Validates the header overrides in `values`, and returns those that are set as text that is equal if they are.

    Each value is `RESET_VALUE` or the argument of `HeaderOverrides.parse` that its key names.
    """
    resets = {name: RESET_VALUE for name, value in values.items() if isinstance(value, str) and value == RESET_VALUE}
    parsed = HeaderOverrides.parse(**{name: value for name, value in values.items() if name not in resets})
    return resets | {
        name: value if isinstance(value, str) else ",".join(f"{number:.15g}" for number in value)
        for name, value in asdict(parsed).items()
        if value
    }
