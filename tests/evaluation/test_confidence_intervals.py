"""Coverage by simulation: how often an interval contains the parameter that generated its sample."""

import numpy as np
import pytest
from scipy import stats

from covid_jax.evaluation.confidence_intervals import estimate_mean_difference, estimate_mean_score
from covid_jax.evaluation.metrics import (
    CLASSIFICATION_METRICS,
    compute_classification_metric,
    estimate_auc_difference,
    estimate_classification_metric,
    estimate_classification_metrics,
)

MIN_COVERAGE = 0.93
# A sampler and its mean.
DICE_DISTRIBUTIONS = {
    "bell": (lambda rng, n: rng.beta(8, 2, n), 0.8),
    "skewed": (lambda rng, n: rng.beta(2, 0.5, n), 0.8),
    "rare failures": (lambda rng, n: np.where(rng.random(n) < 0.05, rng.beta(1, 4, n), rng.beta(16, 4, n)), 0.77),
    "many failures": (lambda rng, n: np.where(rng.random(n) < 0.15, rng.beta(2, 3, n), rng.beta(16, 4, n)), 0.74),
}


def measure_coverage(sample_estimate, true_value, trial_count):
    rng = np.random.default_rng(0)
    intervals = np.array([interval for _ in range(trial_count) if (interval := sample_estimate(rng).interval)])
    assert len(intervals) > 0.8 * trial_count
    coverage = np.mean((intervals[:, 0] <= true_value) & (true_value <= intervals[:, 1]))
    print(f"coverage {coverage:.3f}, median width {np.median(np.diff(intervals)):.2f}")
    return coverage


def sample_predictions(rng, patient_count, images_per_patient, separation, positive_interval=2):
    """Returns labels, probabilities and patient IDs. Half of the variance is between patients, half within."""
    patients = np.repeat(np.arange(patient_count), images_per_patient)
    labels = patients % positive_interval == 0
    noise = (rng.normal(size=patient_count)[patients] + rng.normal(size=len(patients))) / 2**0.5
    return labels, 0.5 + 0.01 * (separation * (labels - 0.5) + noise), patients.astype(str)


def estimate_metric(name, labels, probabilities, patients):
    def compute_statistic(selected):
        return compute_classification_metric(name, labels[selected], probabilities[selected])

    return estimate_classification_metric(name, compute_statistic, labels, probabilities > 0.5, patients)


@pytest.mark.parametrize("patient_count", [5, 7, 30])
class TestCoverage:
    @pytest.mark.parametrize("distribution", DICE_DISTRIBUTIONS)
    def test_dice(self, distribution, patient_count):
        sample, mean = DICE_DISTRIBUTIONS[distribution]
        assert measure_coverage(lambda rng: estimate_mean_score(sample(rng, patient_count)), mean, 2000) >= MIN_COVERAGE

    def test_distances(self, patient_count):
        def sample_estimate(rng):
            return estimate_mean_score(rng.lognormal(2, 0.7, patient_count), np.inf)

        assert measure_coverage(sample_estimate, np.exp(2.245), 2000) >= MIN_COVERAGE

    def test_paired_differences(self, patient_count):
        def sample_estimate(rng):
            return estimate_mean_difference(0.02 * rng.gamma(4, 1, patient_count) - 0.05)

        assert measure_coverage(sample_estimate, 0.03, 2000) >= MIN_COVERAGE

    @pytest.mark.parametrize(("metric", "z_per_separation"), [("auc", 2**-0.5), ("accuracy", 0.5)])
    @pytest.mark.parametrize(("images_per_patient", "separation"), [(1, 1.5), (10, 1.0), (10, 2.5)])
    def test_auc_and_accuracy(self, patient_count, images_per_patient, separation, metric, z_per_separation):
        def sample_estimate(rng):
            return estimate_metric(metric, *sample_predictions(rng, patient_count, images_per_patient, separation))

        assert measure_coverage(sample_estimate, stats.norm.cdf(separation * z_per_separation), 400) >= MIN_COVERAGE

    def test_auc_difference(self, patient_count):
        def sample_estimate(rng):
            labels, probabilities, patients = sample_predictions(rng, patient_count, 10, 1.5)
            _, baseline, _ = sample_predictions(rng, patient_count, 10, 1)
            return estimate_auc_difference(labels, probabilities, baseline, patients, 1)

        true_difference = stats.norm.cdf(1.5 / 2**0.5) - stats.norm.cdf(1 / 2**0.5)
        assert measure_coverage(sample_estimate, true_difference, 400) >= MIN_COVERAGE


@pytest.mark.parametrize("metric", CLASSIFICATION_METRICS)
@pytest.mark.parametrize(("images_per_patient", "separation"), [(1, 1.0), (1, 3.0), (5, 2.0)])
def test_coverage_with_5_positives_among_50_patients(metric, images_per_patient, separation):
    accuracy = stats.norm.cdf(separation / 2)  # of each class
    precision = 0.1 * accuracy / (0.1 * accuracy + 0.9 * (1 - accuracy))
    true_values = {"auc": stats.norm.cdf(separation / 2**0.5), "precision": precision}
    true_values["f1"] = stats.hmean([precision, accuracy])

    def sample_estimate(rng):
        return estimate_metric(metric, *sample_predictions(rng, 50, images_per_patient, separation, 10))

    assert measure_coverage(sample_estimate, true_values.get(metric, accuracy), 300) >= MIN_COVERAGE


def test_coverage_of_an_auc_difference_with_5_positives_among_50_patients():
    def sample_estimate(rng):
        labels, probabilities, patients = sample_predictions(rng, 50, 1, 2, 10)
        return estimate_auc_difference(labels, probabilities, sample_predictions(rng, 50, 1, 1, 10)[1], patients, 1)

    true_difference = stats.norm.cdf(2 / 2**0.5) - stats.norm.cdf(1 / 2**0.5)
    assert measure_coverage(sample_estimate, true_difference, 400) >= MIN_COVERAGE


@pytest.mark.parametrize(
    ("metric", "successes", "trials"),
    [("sensitivity", 2, 2), ("precision", 2, 5), ("specificity", 95, 98), ("accuracy", 97, 100)],
)
def test_one_image_for_each_patient_gets_the_exact_binomial_interval(metric, successes, trials):
    indices = np.arange(100)
    estimates = estimate_classification_metrics(indices < 2, 1.0 * (indices < 5), indices.astype(str))
    assert estimates[metric].interval == pytest.approx(list(stats.binomtest(successes, trials).proportion_ci()))


def test_symmetric_sample_gets_bonferroni_corrected_t_interval():
    values = [-2, -1, 0, 1, 2, 0]
    expected = stats.ttest_1samp(values, 0).confidence_interval(1 - 0.05 / 4)
    assert estimate_mean_difference(values, comparison_count=4).interval == pytest.approx(list(expected))


def test_four_patients_get_no_interval_regardless_of_image_count():
    assert estimate_mean_score([0.5, 0.6, 0.7, 0.8, None]).interval is None
    estimates = estimate_classification_metrics(*sample_predictions(np.random.default_rng(0), 4, 50, 1))
    assert {estimate.interval for estimate in estimates.values()} == {None}
