"""The full prediction for one scan: segmentation, quality control, measurements and optional classification."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from covid_jax.ct.geometry import Grid, HeaderOverrides, NumberList
from covid_jax.ct.io.discovery import get_stem, read_scan
from covid_jax.ct.io.raw import convert_to_array, make_scan_from_array
from covid_jax.ct.quality_control import check_plausibility
from covid_jax.ct.scan import Scan, Slices, Volume
from covid_jax.inference.postprocess import Masks
from covid_jax.inference.segmenter import ModelPaths, Segmenter, load_ensemble_weights
from covid_jax.quantification.external_masks import merge_masks
from covid_jax.quantification.lungs import label_sides
from covid_jax.quantification.result import (
    EXTERNAL_SOURCE,
    SYNTHETIC_CLASSIFIER_WARNING,
    SYNTHETIC_SEGMENTER_WARNING,
    PredictionResult,
)
from covid_jax.runs.weights import StepSelector, load_weights
from covid_jax.utils.filesystem import PathLike

if TYPE_CHECKING:
    from covid_jax.ct.io.raw import InMemoryImage

if TYPE_CHECKING:
    from covid_jax.inference.classifier import Classifier


class Model:
    """A segmenter and an optional classifier, loaded once. `covid_jax.load_model` documents the parameters."""

    def __init__(
        self,
        model: ModelPaths = None,
        classifier: PathLike | None = None,
        *,
        threshold: float | None = None,
        step: StepSelector = None,
        config: PathLike | None = None,
    ) -> None:
        self.segmenter = Segmenter(*load_ensemble_weights(model, step, config), threshold=threshold)
        self.model_id = self.segmenter.model_id
        self.threshold = self.segmenter.postprocess_params["lesion"].threshold
        self._lung_model_id = self.model_id if self.segmenter.segments_lungs else load_weights().model_id
        # Compiles the network while the first scan is being read.
        blank = Volume(np.zeros((1, 64, 64), np.int16), Grid.from_axial_spacing((5, 5, 5), (1, 64, 64)))
        self._warmup = ThreadPoolExecutor(1).submit(self.segmenter, blank)
        self.classifier = None
        if classifier:
            from covid_jax.inference.classifier import Classifier  # imports the data pipeline

            self.classifier = Classifier(classifier)

    def __call__(
        self,
        image: "PathLike | InMemoryImage",
        *,
        spacing: NumberList = None,
        affine: ArrayLike | None = None,
        to_hu: NumberList = None,
        orientation: str | None = None,
    ) -> PredictionResult:
        """Segments and measures one scan.

        Args:
            image: The path of a scan, a nibabel or SimpleITK image, or an array in HU or in gray levels from 0 to 255.
                Without `affine` or `orientation`, an array is one axial slice or (slices, rows, columns), from head to
                feet, with anterior at the top and the patient's right at the left.
            spacing: Millimetres along each axis of the array or file.
            affine: An array's 4 x 4 NIfTI affine, in place of `spacing`.
            to_hu: The slope and intercept that convert the values to HU.
            orientation: The direction in which each axis points, such as "LPS".

        Returns:
            The masks and probabilities, shaped like the input, and the measurements.
        """
        header_overrides = HeaderOverrides.parse(to_hu, orientation, spacing)
        if isinstance(image, str | os.PathLike):
            return self.predict_scan(
                read_scan(Path(image), header_overrides), get_stem(Path(image)), keep_probabilities=True
            )
        values, image_affine = convert_to_array(image)
        scan = make_scan_from_array(values, header_overrides, image_affine if affine is None else affine)
        return replace(self.predict_scan(scan, "array", keep_probabilities=True), is_2d_array=values.ndim == 2)

    def predict_scan(
        self,
        scan: Scan,
        name: str,
        external_masks: Masks | None = None,
        edited_masks: Masks | None = None,
        *,
        keep_probabilities: bool = False,
        classifier: "Classifier | None" = None,
    ) -> PredictionResult:
        """Returns the result for the case `name`, or raises `UserError` if `scan` fails quality control.

        `external_masks` come from another tool, and `edited_masks` are corrections of an earlier prediction. Both
        replace the predicted masks of the same name. `classifier` overrides the model's own.
        """
        external_masks = external_masks or {}
        user_masks = external_masks | (edited_masks or {})
        probabilities = scan.create_empty_mask() if keep_probabilities else None
        masks, warnings = self._segment_scan(scan, probabilities), list[str]()
        if external_masks:
            masks, warnings = merge_masks(scan, masks, external_masks, clip_lesion=False)
        if edited_masks:
            masks, correction_warnings = merge_masks(scan, masks, edited_masks)
            warnings += correction_warnings
        if not ("lesion" in user_masks and {"lung", "lobes"} & user_masks.keys()):
            check_plausibility(scan, masks["lung"])
        provenance = {
            "model": EXTERNAL_SOURCE if "lesion" in external_masks else self.model_id,
            "lung_model": EXTERNAL_SOURCE if {"lung", "lobes"} & external_masks.keys() else self._lung_model_id,
            "threshold": None if "lesion" in external_masks else self.threshold,
            "corrected": bool(edited_masks),
        }
        if self.segmenter.is_synthetic:
            warnings.append(SYNTHETIC_SEGMENTER_WARNING)
        if (classifier := classifier or self.classifier) and classifier.weights.is_synthetic:
            warnings.append(SYNTHETIC_CLASSIFIER_WARNING)
        result = replace(
            PredictionResult.from_masks(scan, masks, name, provenance, warnings), probabilities=probabilities
        )
        if not classifier:
            return result
        # A classifier must read the masks of the segmenter that it was trained on, unless the user corrected them.
        segmenter = classifier.segmenter
        is_same = segmenter.segments_lungs and segmenter.model_id == self.model_id
        is_same &= segmenter.postprocess_params == self.segmenter.postprocess_params
        lesion = (masks if edited_masks or (is_same and not external_masks) else segmenter.predict_own_masks(scan))[
            "lesion"
        ]
        classification, explanation = classifier.classify_scan(scan, lesion, masks["lung"])
        return replace(result, summary=result.summary | classification, explanation=explanation)

    def _segment_scan(self, scan: Scan, probability_output: Slices | None) -> Masks:
        self._warmup.result()
        masks = self.segmenter(scan, probability_output)
        return masks | {"lung": label_sides(masks["lung"], scan)}
