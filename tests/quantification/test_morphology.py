import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from covid_jax.quantification.morphology import compute_component_volumes, remove_small_components


@given(st.integers(0, 10**6), st.sampled_from([0, 0.02, 0.08, 0.3, 1]))
def test_connected_components_match_scipy(seed, density):
    rng = np.random.default_rng(seed)
    mask, voxel_volumes_ml = np.uint8(rng.random((7, 12, 14)) < density), rng.uniform(0.5, 2, 7)
    mask[rng.integers(7)] = 0
    labels = ndimage.label(mask, np.ones((3, 3, 3)))[0]
    expected_ml = np.bincount(labels.ravel(), (mask * voxel_volumes_ml[:, None, None]).ravel())
    np.testing.assert_allclose(np.sort(compute_component_volumes(mask, voxel_volumes_ml)), np.sort(expected_ml[1:]))
    remove_small_components(mask, voxel_volumes_ml, 3)
    np.testing.assert_array_equal(mask, (expected_ml >= 3)[labels])
