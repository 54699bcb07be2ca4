from functools import partial

import numpy as np
import pytest

from covid_jax.data.sampling import compute_sampling_weights, sample_batch_indices


@pytest.mark.parametrize(
    ("positive_fraction", "balance", "expected"), [(0.8, 0, [0.2] * 5), (0.6, 1, [0.1, 0.1, 0.1, 0.3, 0.4])]
)
def test_sampling_weights_match_hand_computed_values(positive_fraction, balance, expected):
    patients, positive = ["a", "a", "a", "b", "a"], [True, True, True, True, False]
    actual = compute_sampling_weights(patients, positive, positive_fraction=positive_fraction, balance=balance)
    assert actual == pytest.approx(expected)


def test_batches_follow_the_weights_and_depend_only_on_seed_and_step():
    sample_step = partial(sample_batch_indices, np.array([0.25, 0.25, 1]), 3, 400)
    assert np.bincount(sample_step(9)) / 400 == pytest.approx([0.25, 0, 0.75], abs=0.06)
    assert np.array_equal(sample_step(9), sample_step(9))
    assert not np.array_equal(sample_step(9), sample_step(10))
