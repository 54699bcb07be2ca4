from pathlib import Path

import numpy as np
import pytest

from covid_jax.data.case import DatasetCase
from covid_jax.data.sources.pairing import PredictedMaskReader
from covid_jax.errors import UserError
from tests.builders import make_noise_image, make_rectangle_mask, save_image


@pytest.mark.parametrize(
    ("image", "expected_mask", "other_file"),
    [
        ("a", "a", "a_mask"),
        ("a", "deep/a_seg", "b"),
        ("a_0000", "a", "b"),
        ("a", "a/lesion", "a/lung"),
        ("p/ct", "p/ct", "q/ct"),
    ],
)
def test_predicted_masks_are_matched_by_name_and_directory(image, expected_mask, other_file, tmp_path):
    save_image(image_path := tmp_path / f"images/{image}.png", make_noise_image(0))
    save_image(tmp_path / f"masks/{expected_mask}.png", make_rectangle_mask())
    save_image(tmp_path / f"masks/{other_file}.png", 0 * make_rectangle_mask())
    case = DatasetCase(f"{image}.png", image_path, "")
    masks = PredictedMaskReader(tmp_path / "masks", [case])(case, case.read_scan())
    np.testing.assert_array_equal(masks["lesion"][0], make_rectangle_mask(value=1))


@pytest.mark.parametrize(
    ("masks", "message"),
    [(["other"], "no mask for p/ct.png, q/ct.png"), (["x/ct", "y/ct"], "Several masks"), (["ct"], "matches both")],
)
def test_missing_ambiguous_and_shared_predicted_masks_are_errors(masks, message, tmp_path):
    for name in masks:
        save_image(tmp_path / f"{name}.png", make_rectangle_mask())
    cases = [DatasetCase(f"{patient}/ct.png", Path(patient, "ct.png"), patient) for patient in "pq"]
    with pytest.raises(UserError, match=message):
        PredictedMaskReader(tmp_path, cases)
