"""The masks and measurements of one scan."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from covid_jax.ct.scan import Scan, Slices, Volume
from covid_jax.quantification.lobes import segment_lobes
from covid_jax.quantification.lungs import LungCoverage
from covid_jax.quantification.measures import compute_measures
from covid_jax.utils.filesystem import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Summary = dict[str, Any]  # the content of summary.json
EXTERNAL_SOURCE = "given"  # replaces a model's id where the user supplied the mask
# Remeasuring a corrected case finds these two in its stored summary.json by their text.
SYNTHETIC_SEGMENTER_WARNING = (
    "This model was trained on synthetic phantoms only. Its masks mean nothing on a real scan."
)
SYNTHETIC_CLASSIFIER_WARNING = "The classifier was trained on synthetic phantoms only."


class Explanation(NamedTuple):
    """Visual explanations of a classifier's output."""

    caption: str
    images: dict[int, np.ndarray]  # BGR, by slice index, in order of descending probability


@dataclass(frozen=True)
class PredictionResult:
    """The fields are in axial order. The mask properties are shaped like the input: a list for image files."""

    scan: Scan
    masks: dict[str, Slices]  # uint8, by target name, with the lungs labelled by side
    coverage: LungCoverage
    summary: Summary
    explanation: Explanation | None = None
    probabilities: Slices | None = None  # of lesion, as uint8
    is_2d_array: bool = False  # the input had no slice axis

    @classmethod
    def from_masks(
        cls, scan: Scan, masks: dict[str, Slices], name: str, provenance: Summary, warnings: Sequence[str]
    ) -> "PredictionResult":
        """Measures `masks`, after segmenting the lobes if they are absent and the scan covers both lungs.

        `provenance` holds the summary's entries on where the masks came from, such as `model` and `threshold`.
        """
        coverage = LungCoverage.from_mask(scan, masks["lung"])
        lobes_source = EXTERNAL_SOURCE if "lobes" in masks else None
        needs_lobes = coverage.is_whole and not lobes_source
        if needs_lobes and isinstance(scan, Volume) and (lobes := segment_lobes(scan, np.asarray(masks["lung"]))):
            masks, lobes_source = masks | {"lobes": lobes.labels}, lobes.source
        summary = {
            "case": name,
            **asdict(compute_measures(scan, masks, coverage)),
            "lobes_from": lobes_source,
            "slice_count": len(scan.hu),
            "slice_mm": float(scan.grid.thicknesses.mean()) if isinstance(scan, Volume) else None,
            **provenance,
            "warnings": [*coverage.warnings, *scan.warnings, *warnings],
        }
        return cls(scan, masks, coverage, summary)

    def __repr__(self) -> str:
        summary = self.summary
        percent = None if summary["lesion_percent"] is None else round(summary["lesion_percent"], 1)
        fields = {"case": summary["case"], "lesion_percent": percent, "ct_score": summary["ct_score"]}
        fields |= {"slice_count": summary["slice_count"], "warning_count": len(summary["warnings"])}
        return f"PredictionResult({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    @property
    def image(self) -> Slices:
        """The CT in HU, as int16, shaped like the masks."""
        return self._to_input_shape(self.scan.hu)

    @property
    def lesion(self) -> Slices:
        """uint8: 1 for lesion, and 0 elsewhere."""
        return self.get_mask("lesion")

    @property
    def lung(self) -> Slices:
        """uint8: 1 for the left lung and 2 for the right."""
        return self.get_mask("lung")

    @property
    def kinds(self) -> Slices | None:
        """uint8: 1 for ground glass and 2 for consolidation. None if the model does not separate them."""
        return self.get_mask("kinds") if "kinds" in self.masks else None

    @property
    def effusion(self) -> Slices | None:
        """uint8: 1 for pleural effusion, which is neither lung nor lesion. None if the model does not segment it."""
        return self.get_mask("effusion") if "effusion" in self.masks else None

    @property
    def lobes(self) -> Slices | None:
        """uint8: 1 to 5 as in `LOBE_LABELS`. None unless the scan covers both lungs."""
        return self.get_mask("lobes") if "lobes" in self.masks else None

    @property
    def probability(self) -> Slices | None:
        """The lesion probability, as float32 from 0 to 1 in steps of 1/255. None unless it was kept."""
        if self.probabilities is None:
            return None
        if isinstance(self.probabilities, list):
            return self._to_input_shape([probability / np.float32(255) for probability in self.probabilities])
        return self._to_input_shape(self.probabilities / np.float32(255))

    def get_mask(self, target: str) -> Slices:
        """Returns the mask of any target, a custom one included, shaped like the input."""
        return self._to_input_shape(self.masks[target])

    # These methods are for Python users. They import from cohort/ and reports/, which define the output formats.

    @property
    def row(self) -> Summary:
        """The summary as flat columns, named as in summary.csv."""
        from covid_jax.cohort.table import flatten_summary, round_measurements

        return {"case": self.summary["case"]} | round_measurements(flatten_summary(self.summary))

    def save(self, folder: PathLike, *, probabilities: bool = False) -> None:
        """Writes the masks, summary.json and report.html into `folder`, and with `probabilities` also that map."""
        from covid_jax.cohort.outputs import write_case_outputs

        write_case_outputs(self if probabilities else replace(self, probabilities=None), folder)

    def plot(self, slice_index: int | None = None) -> "Figure":
        """Draws an axial slice with the masks. `slice_index` counts from the head; the default has the most lesion."""
        from covid_jax.reports.notebook import plot_result

        return plot_result(self, slice_index)

    def _repr_html_(self) -> str:
        from covid_jax.reports.notebook import render_measurements

        return render_measurements(self)

    def _to_input_shape(self, slices: Slices) -> Slices:
        reoriented = self.scan.to_input_orientation(slices)
        return reoriented[0] if self.is_2d_array else reoriented
