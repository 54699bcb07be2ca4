"""Calls the functions of `config.custom_metrics` on each patient's lesion masks."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from covid_jax import registry
from covid_jax.ct.scan import Slices, Volume
from covid_jax.data.case import DatasetCase
from covid_jax.data.ground_truth import AnnotatedScan
from covid_jax.data.targets import LESION, UNKNOWN
from covid_jax.errors import UserError, format_error
from covid_jax.evaluation.metrics import compute_mean

log = logging.getLogger(__name__)


class MetricInputs(NamedTuple):
    """The arguments of a custom metric. Unlabelled pixels are False in both masks."""

    prediction: np.ndarray  # bool (slices, rows, columns)
    ground_truth: np.ndarray
    spacing: tuple[float, ...] | None  # mm along those axes; None for 2D images


class CustomMetricScorer:
    """Scores a patient's volumes separately and their 2D images as one stack, and averages the values."""

    def __init__(self, function_names: Mapping[str, str], cases: Iterable[DatasetCase]) -> None:
        """`function_names` is by metric name. `add_case` must be called once for each of `cases`."""
        self._functions = {name: registry.get_function(function) for name, function in function_names.items()}
        self._remaining_counts = Counter(case.patient for case in cases)
        self._pending_images: dict[str, list[np.ndarray]] = defaultdict(list)
        self._values: dict[tuple[str, str], list[float | None]] = defaultdict(list)  # by patient and metric

    def add_case(self, annotated: AnnotatedScan, lesion: Slices, indices: Sequence[int]) -> None:
        """Adds the slices at `indices` of a scan, whose predicted mask is `lesion`."""
        if not self._functions:
            return
        case, scan, ground_truth = annotated
        labels, predicted = ground_truth[LESION.name][list(indices)], np.asarray(lesion)[list(indices)]
        masks = np.stack([(predicted == 1) & (labels != UNKNOWN), labels == 1])
        if isinstance(scan, Volume):
            self._call_functions(case.patient, MetricInputs(masks[0], masks[1], tuple(scan.grid.spacing.tolist())))
        else:
            self._pending_images[case.patient].append(masks)
        self._remaining_counts[case.patient] -= 1
        if not self._remaining_counts[case.patient] and (images := self._pending_images.pop(case.patient, None)):
            shape = np.max([image.shape for image in images], axis=0)
            masks = np.hstack([np.pad(image, [(0, size) for size in shape - image.shape]) for image in images])
            self._call_functions(case.patient, MetricInputs(masks[0], masks[1], None))

    def get_scores(self, patient: str) -> dict[str, float | None]:
        """Returns each metric of `patient` by name, with None where it is undefined."""
        return {name: compute_mean(self._values[patient, name]) for name in self._functions}

    def _call_functions(self, patient: str, inputs: MetricInputs) -> None:
        for name, function in self._functions.items():
            try:  # on copies, since a function may modify its arguments
                result = function(inputs.prediction.copy(), inputs.ground_truth.copy(), inputs.spacing)
                value = math.nan if result is None else float(result)
            except Exception as error:
                raise UserError(
                    f"custom_metrics.{name} failed on patient {patient}, with spacing={inputs.spacing} "
                    f"({format_error(error)}). It must return one number, or None where it is undefined. "
                    "Correct it and repeat the command; completed training is not repeated."
                ) from error
            if math.isinf(value):
                log.warning(f"custom_metrics.{name} is infinite for patient {patient}, and is treated as undefined.")
            self._values[patient, name].append(value if math.isfinite(value) else None)
