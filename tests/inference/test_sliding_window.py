from functools import partial

import jax
import numpy as np
import pytest
from scipy import ndimage

from covid_jax.errors import UserError
from covid_jax.inference.sliding_window import plan_windows, predict_slabs, predict_volume


@pytest.mark.parametrize(
    ("length", "expected_starts"), [(5, [0]), (32, [0]), (33, [0, 8]), (80, [0, 24, 48]), (96, [0, 24, 40, 64])]
)
def test_windows_are_aligned_to_the_stride_and_their_weights_sum_to_one(length, expected_starts):
    starts, weights = plan_windows(length, 32, 0.25, 8)
    assert starts.tolist() == expected_starts
    totals = np.bincount((starts[:, None] + np.arange(32)).ravel(), weights.ravel())
    np.testing.assert_allclose(totals, 1, atol=1e-6)


@pytest.mark.parametrize("overlap", [0.25, 0.5])
def test_sliding_window_agrees_with_one_whole_pass(overlap):
    """The network is a 3x3x3 mean with zero padding, so each window's border is wrong by up to 70%."""
    volume = np.random.default_rng(0).integers(256, size=(80, 64, 64), dtype=np.uint8)

    def predict_patches(patches):
        return jax.lax.reduce_window(patches / (27 * 255), 0.0, jax.lax.add, (1, 3, 3, 3, 1), (1,) * 5, "SAME")

    starts, weights = plan_windows(64, 32, overlap, 4)
    predict_batch = jax.jit(partial(predict_slabs, predict_patches, class_count=1, starts=starts, weights=weights))
    predict = partial(map, lambda slab: np.asarray(predict_batch(slab[None, ..., None]))[0])
    patch = {"spacing_mm": 2.0, "depth": 32, "overlap": overlap}
    actual = np.stack(list(predict_volume(predict, volume, 2.0 * np.arange(80), patch, 4)))
    np.testing.assert_allclose(actual[..., 0], ndimage.uniform_filter(1.0 * volume, 3, mode="constant"), atol=1.5)


@pytest.mark.parametrize(
    "positions_mm", [np.arange(101) * 0.5, np.arange(7) * 8.0, np.array([0.0, 2, 4, 10, 20, 22]), np.zeros(1)]
)
def test_outputs_return_to_the_positions_of_the_input_slices(positions_mm):
    images = np.uint8(4 * positions_mm)[:, None, None] * np.ones((4, 4), np.uint8)
    predict = partial(map, lambda slab: slab[..., None] / np.float32(255))
    outputs = predict_volume(predict, images, positions_mm, {"spacing_mm": 2.0, "depth": 8, "overlap": 0.25}, 2)
    assert [output[0, 0, 0] for output in outputs] == (4 * positions_mm).tolist()


def test_a_scan_without_spacing_is_rejected():
    with pytest.raises(UserError, match="needs a volume with voxel spacing"):
        next(predict_volume(None, [], np.full(3, np.nan), {}, 1))
