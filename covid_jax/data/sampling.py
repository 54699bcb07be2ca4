"""Weighted sampling of training slices. A batch is a pure function of (seed, step), so resuming needs no state."""

from collections import Counter
from collections.abc import Sequence

import numpy as np


def sample_batch_indices(cumulative_weights: np.ndarray, seed: int, batch_size: int, step: int) -> np.ndarray:
    """Samples `batch_size` indices with replacement from `cumulative_weights`. Deterministic in (`seed`, `step`)."""
    uniform = np.random.default_rng([seed, step]).random(batch_size)
    return cumulative_weights.searchsorted(uniform * cumulative_weights[-1])


def compute_sampling_weights(
    patients: Sequence[str], positive: Sequence[bool], *, positive_fraction: float, balance: float
) -> np.ndarray:
    """Returns each slice's sampling probability, given its patient and whether it is `positive`.

    Positive slices receive `positive_fraction` of the total. Within a class, `balance=0` weights all slices equally and
    `balance=1` all patients.
    """
    groups = list(zip(patients, positive, strict=True))
    group_sizes = Counter(groups)
    weights = np.array([float(group_sizes[group]) ** -balance for group in groups])
    for is_positive, fraction in ((True, positive_fraction), (False, 1 - positive_fraction)):
        if (in_class := np.equal(positive, is_positive)).any():
            weights[in_class] *= fraction / weights[in_class].sum()
    return weights / weights.sum()
