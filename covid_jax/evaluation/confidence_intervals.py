"""95% confidence intervals over patients. docs/scoring.md gives the methods and their coverage in simulation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy import special

ALPHA = 0.05  # the two-sided significance level
MIN_P_VALUE = 1e-15  # before correction; smaller ones are reported as this
MIN_PATIENT_COUNT = 5  # fewer patients get no interval
MAX_JACKKNIFE_GROUPS = 200  # with more patients than this, the jackknife omits several at a time
PSEUDO_COUNT = 0.25  # weight, in patients, of an unobserved outcome at each end of a score's range
Statistic = Callable[[np.ndarray], float | None]  # computes a metric on the images that a boolean mask selects


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence interval. Either is None where it is undefined."""

    value: float | None = None
    interval: list[float] | None = None
    p_value: float | None = None  # of a difference: below `ALPHA` exactly if `interval` excludes 0
    patient_count: int | None = field(default=None, compare=False)  # that a mean or a proportion rests on

    @property
    def verdict(self) -> str:
        """For a difference: on which side of 0 its interval lies, in words."""
        if self.interval is None:
            return "too few patients to test"
        return "higher" if self.interval[0] > 0 else "lower" if self.interval[1] < 0 else "no clear difference"


@dataclass(frozen=True)
class Agreement:
    """Bland-Altman analysis (1986) of a measurement against its ground truth, with one element per patient."""

    prediction: np.ndarray
    ground_truth: np.ndarray

    @property
    def bias(self) -> Estimate:
        """The mean error, in the measurement's unit."""
        return estimate_mean((self.prediction - self.ground_truth).tolist())

    @property
    def limits(self) -> list[float] | None:
        """The 95% prediction interval of a new patient's error, which tends to bias ± 1.96 SD with many patients."""
        errors = self.prediction - self.ground_truth
        if len(errors) < MIN_PATIENT_COUNT:
            return None
        half_width = _compute_t_quantile(len(errors)) * errors.std(ddof=1) * (1 + 1 / len(errors)) ** 0.5
        return [float(errors.mean() - half_width), float(errors.mean() + half_width)]


def estimate_mean_score(values: Sequence[float | None], upper_bound: float = 1.0) -> Estimate:
    """Estimates the mean of per-patient `values` in [0, `upper_bound`], ignoring None.

    Scores cluster, and a few patients fail badly. A small sample often contains no such outlier, so the interval is
    widened towards both ends of the range by `PSEUDO_COUNT`.
    """
    sample = [value for value in values if value is not None]
    estimate = estimate_mean(sample)
    if estimate.value is None or estimate.interval is None:
        return estimate
    mean, (low, high) = estimate.value, estimate.interval
    weight, extreme = PSEUDO_COUNT / len(sample), upper_bound if upper_bound < math.inf else 2 * max(sample)
    interval = [max(low - weight * mean, 0.0), min(high + weight * (extreme - mean), upper_bound)]
    return replace(estimate, interval=interval)


def estimate_mean(values: Sequence[float | None]) -> Estimate:
    """Estimates the mean of per-patient `values` of any range, ignoring None."""
    sample = np.array([value for value in values if value is not None], float)
    estimate = Estimate(float(sample.mean()) if len(sample) else None, patient_count=len(sample))
    if len(sample) < MIN_PATIENT_COUNT:
        return estimate
    return replace(estimate, interval=(sample.mean() + _compute_margins(sample, ALPHA)).tolist())


def estimate_mean_difference(values: Sequence[float] | np.ndarray, comparison_count: int = 1) -> Estimate:
    """Estimates and tests the mean of per-patient differences, Bonferroni-corrected for `comparison_count` tests."""
    if len(sample := np.asarray(values, float)) < MIN_PATIENT_COUNT:
        return estimate_mean(sample.tolist())
    return _estimate_difference(float(sample.mean()), partial(_compute_margins, sample), comparison_count)


def estimate_proportion(
    statistic: Statistic, patients: Sequence[str], denominator: np.ndarray, max_trials: float | None = None
) -> Estimate:
    """Estimates a `statistic` in [0, 1] over images, by Clopper-Pearson at an effective sample size.

    A jackknife over patients gives that size (Korn and Graubard 1998), which is at least the effective number of
    patients in `denominator`. With one image for each patient, the interval is the exact binomial one.

    Args:
        statistic: The metric.
        patients: Each image's patient ID.
        denominator: Each image's weight, from 0 to 1, in the metric's denominator: for sensitivity, 1 if positive.
        max_trials: The largest effective sample size. By default, the number of images in `denominator`.
    """
    value = statistic(np.ones(len(patients), bool))
    image_counts = np.bincount(np.unique(patients, return_inverse=True)[1], denominator)
    image_count, patient_count = float(image_counts.sum()), int(np.count_nonzero(image_counts))
    if value is None or len(set(patients)) < MIN_PATIENT_COUNT:
        return Estimate(value, patient_count=patient_count)
    if not patient_count:
        return Estimate(value, [0.0, 1.0], patient_count=0)
    trials = min(image_count**2 / np.sum(image_counts**2), image_count)  # Kish's, as if a patient's images all agreed
    if trials < (max_trials := max_trials or image_count) and patient_count > 1:
        pseudo_values = _compute_jackknife(statistic, patients)[1]
        if len(pseudo_values) and (variance := pseudo_values.var(ddof=1) / len(pseudo_values)) > 1e-15:
            variance *= (_compute_t_quantile(patient_count) / 1.96) ** 2
            trials = np.clip(value * (1 - value) / variance, trials, max_trials)
    successes, failures = value * trials, (1 - value) * trials
    low = special.betaincinv(successes, failures + 1, 0.025) if successes else 0.0
    high = special.betaincinv(successes + 1, failures, 0.975) if failures else 1.0
    return Estimate(value, [float(low), float(high)], patient_count=patient_count)


def estimate_paired_difference(
    statistic: Statistic, baseline: Statistic, patients: Sequence[str], denominator: np.ndarray, comparison_count: int
) -> Estimate:
    """Estimates `statistic` minus `baseline` on the same images, by a jackknife over their `patients`.

    The patients of the images that the boolean `denominator` selects give the degrees of freedom.
    """

    def compute_difference(selected: np.ndarray) -> float | None:
        value, baseline_value = statistic(selected), baseline(selected)
        return None if value is None or baseline_value is None else value - baseline_value

    value, pseudo_values = _compute_jackknife(compute_difference, patients)
    if value is None or len(pseudo_values) < MIN_PATIENT_COUNT:
        return Estimate(value)
    sample_sizes = len(set(np.asarray(patients)[denominator])), len(pseudo_values)

    def compute_margins(alpha: float) -> np.ndarray:
        t, jackknife_t = (_compute_t_quantile(size, alpha) for size in sample_sizes)
        return np.asarray(np.clip(t / jackknife_t * _compute_margins(pseudo_values, alpha), -1 - value, 1 - value))

    return _estimate_difference(value, compute_margins, comparison_count)


def _estimate_difference(
    value: float, compute_margins: Callable[[float], np.ndarray], comparison_count: int
) -> Estimate:
    """Returns the corrected interval, and as the p-value the significance level at which that interval touches 0.

    `compute_margins(alpha)` returns the offsets of the lower and the upper bound from `value`.
    """
    from scipy.optimize import brentq  # slow to import

    def compute_distance_from_zero(log_alpha: float) -> float:
        """Is positive if the interval excludes 0."""
        low, high = value + compute_margins(math.exp(log_alpha))
        return float(max(low, -high))

    bracket = math.log(MIN_P_VALUE), -1e-6
    if compute_distance_from_zero(bracket[0]) > 0:
        p_value = MIN_P_VALUE
    elif compute_distance_from_zero(bracket[1]) <= 0:
        p_value = 1.0
    else:
        p_value = math.exp(brentq(compute_distance_from_zero, *bracket))
    interval = (value + compute_margins(ALPHA / comparison_count)).tolist()
    return Estimate(value, interval, min(comparison_count * p_value, 1.0))


def _compute_margins(sample: np.ndarray, alpha: float) -> np.ndarray:
    """Returns the offsets from the mean of `sample` to the bounds of its interval at the significance level `alpha`.

    Student's t interval is widened on the skewed side by the Cornish-Fisher term (Johnson 1978).
    """
    count, stddev, t = len(sample), float(sample.std(ddof=1)), _compute_t_quantile(len(sample), alpha)
    skewness = count / (count - 1) / (count - 2) * float(np.sum(((sample - sample.mean()) / max(stddev, 1e-12)) ** 3))
    shift, standard_error = skewness * (2 * t**2 + 1) / (6 * count**0.5), stddev / count**0.5
    return np.array([(min(shift, 0) - t) * standard_error, (max(shift, 0) + t) * standard_error])


def _compute_t_quantile(sample_size: int, alpha: float = ALPHA) -> float:
    """Returns the two-sided critical value of Student's t at the significance level `alpha`."""
    return -float(special.stdtrit(sample_size - 1, alpha / 2))


def _compute_jackknife(statistic: Statistic, patients: Sequence[str]) -> tuple[float | None, np.ndarray]:
    """Returns `statistic` and Tukey's pseudo-values, which are empty if omitting a patient leaves it undefined."""
    groups = np.unique(patients, return_inverse=True)[1] % MAX_JACKKNIFE_GROUPS
    value, count = statistic(np.ones(len(patients), bool)), groups.max(initial=-1) + 1
    replicates = np.array([statistic(groups != group) for group in range(count)], float)
    if value is None or np.isnan(replicates).any():
        return value, np.zeros(0)
    return value, count * value - (count - 1) * replicates
