"""P-values, tables over folds, and paired comparisons of custom metrics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from covid_jax.evaluation.comparison import RunResult, rank_experiments
from covid_jax.evaluation.confidence_intervals import estimate_mean_difference
from covid_jax.evaluation.metrics import estimate_auc_difference
from covid_jax.reports.comparison import build_comparison_rows
from covid_jax.reports.document import format_p_value
from covid_jax.reports.folds import build_fold_rows

SYMMETRIC_NOISE = np.array([-5, 1, 3, -3, 5, -1]) / 100


def make_fold_runs(name, dice, errors):
    """Returns three folds of two patients each. `errors` is a custom metric."""
    runs = []
    for fold in range(3):
        rows = {str(i): {"dice": dice[i], "error": errors[i], "lesion_pixels": 9} for i in (2 * fold, 2 * fold + 1)}
        metrics = {"task": "segmentation", "config": name, "leaking": False, "synthetic": False, "sensitivity": None}
        metrics |= {"by_patient": rows, "custom_metrics": {"error": "compute_error"}, "error_interval": None}
        runs.append(RunResult(metrics, {}, {}, name, fold))
    return runs


def test_folds_and_corrected_p_values_match_numpy_scipy_and_statsmodels():
    dice, errors = np.linspace(0.5, 0.8, 6), np.linspace(-300, 200, 6)
    scores = {
        "best": (dice, errors),
        "near": (dice - 0.03 + SYMMETRIC_NOISE, errors + 7 + 100 * SYMMETRIC_NOISE),
        "far": (dice - 0.2 + SYMMETRIC_NOISE, errors - 90 + 100 * SYMMETRIC_NOISE),
    }
    rankings = rank_experiments([run for name, values in scores.items() for run in make_fold_runs(name, *values)])
    rows = {row["config"]: row for row in build_comparison_rows(rankings)}
    for index, column in enumerate(("versus_best", "error_versus_best")):
        tests = [stats.ttest_rel(scores[name][index], scores["best"][index]) for name in ("near", "far")]
        expected = multipletests([test.pvalue for test in tests] + [1], method="bonferroni")[1]  # of three pairs
        assert [rows[name][f"{column}_p_value"] for name in ("near", "far")] == pytest.approx(expected[:2])
        assert rows["far"][f"{column}_low"] == pytest.approx(tests[1].confidence_interval(1 - 0.05 / 3).low)
    assert rows["best"]["error_low"] == pytest.approx(stats.ttest_1samp(errors, 0).confidence_interval().low)

    fold_means = errors.reshape(3, 2).mean(axis=1)
    fold_rows = {row["fold"]: row["error"] for row in build_fold_rows(rankings) if row["config"] == "best"}
    assert fold_rows == pytest.approx(dict(enumerate(fold_means)) | {"mean": -50, "sd": fold_means.std(ddof=1)})
    assert rows["best"]["dice_fold_sd"] == pytest.approx(0.12)


@given(st.integers(0, 2**16), st.integers(1, 10))
def test_a_p_value_is_significant_exactly_if_its_interval_excludes_zero(seed, comparison_count):
    rng, labels = np.random.default_rng(seed), np.arange(24) % 3 == 0
    skewed = (rng.exponential(size=rng.integers(5, 30)) - rng.uniform(0, 2)) * rng.choice([-1, 1])
    probabilities = rng.random(24) + labels * rng.random(), rng.random(24)
    for estimate in (
        estimate_mean_difference(skewed, comparison_count),
        estimate_auc_difference(labels, *probabilities, list(map(str, range(24))), comparison_count),
    ):
        assert (estimate.p_value < 0.05) == (not estimate.interval[0] <= 0 <= estimate.interval[1])


def test_identical_scores_have_a_p_value_of_one():
    assert estimate_mean_difference([0.0] * 5).p_value == 1


@pytest.mark.parametrize(
    ("p_value", "expected"), [(0.0004, "p < 0.001"), (0.0312, "p = 0.031"), (0.0498, "p < 0.05"), (0.05, "p = 0.050")]
)
def test_a_rounded_p_value_keeps_its_significance(p_value, expected):
    assert format_p_value(p_value) == expected
