"""Each statistic against its textbook formula or scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from covid_jax.analysis.dataset import Outcome
from covid_jax.analysis.statistics import compute_associations, compute_reader_agreement
from tests.cohorts import make_cohort

Z = 1.959964
SCANS, CLINICAL = map(pd.DataFrame, make_cohort(90))
MEASURES, COVARIATES = SCANS[["ct_score", "lung_ml", "lesion_ml"]].astype(float), CLINICAL[["age", "sex"]]
EVENTS = (CLINICAL["icu"] == "yes").astype(float)


def associate(measures, values, covariates=None, labels=("no", "yes")):
    measures = pd.DataFrame(measures, dtype=float)
    outcome = Outcome("outcome", pd.Series(values, dtype=float), labels)
    return compute_associations(measures, outcome, pd.DataFrame(covariates, index=measures.index))


def apply_holm(p_values):
    ascending = sorted(p_values)
    scaled = [(len(ascending) - rank) * p_value for rank, p_value in enumerate(ascending)]
    return [min(1, max(scaled[: ascending.index(p_value) + 1])) for p_value in p_values]


def test_auc_interval_and_test_follow_delong_and_mann_whitney():
    table, p_values = associate(MEASURES, EVENTS), []
    for name, values in MEASURES.items():
        wins = (np.sign(np.subtract.outer(*(values[EVENTS.eq(value)].to_numpy() for value in (1, 0)))) + 1) / 2
        auc, (positive_count, negative_count) = roc_auc_score(EVENTS, values), wins.shape
        error = (wins.mean(1).var(ddof=1) / positive_count + wins.mean(0).var(ddof=1) / negative_count) ** 0.5
        odds = auc / (1 - auc) * np.exp(np.array([-Z, Z]) * error / auc / (1 - auc))
        assert table.at[name, "auc"] == pytest.approx(auc)
        assert table.at[name, "auc_low"] == pytest.approx(odds[0] / (1 + odds[0]))
        assert table.at[name, "auc_high"] == pytest.approx(odds[1] / (1 + odds[1]))
        variance = wins.size * values.rank().var() / len(values)  # of the permutation distribution, with ties
        p_values.append(2 * stats.norm.sf((abs(wins.sum() - wins.size / 2) - 0.5) / variance**0.5))
    assert list(table["auc_p_value"]) == pytest.approx(apply_holm(p_values))


def test_adjusted_odds_ratio_matches_scikit_learn_on_complete_cases():
    table, p_values = associate(MEASURES, EVENTS, COVARIATES.assign(age=COVARIATES["age"][5:])), []
    for name, values in MEASURES[5:].items():
        columns = [(values - values.mean()) / values.std(), COVARIATES["age"][5:] / 50, COVARIATES["sex"][5:] == "M"]
        design = np.column_stack([*columns, np.ones(85)])
        model = LogisticRegression(C=1e12, solver="newton-cg", fit_intercept=False, tol=1e-10).fit(design, EVENTS[5:])
        information = design.T * model.predict_proba(design).prod(axis=1) @ design
        coefficient, error = model.coef_[0, 0], np.linalg.inv(information)[0, 0] ** 0.5
        assert table.at[name, "model_patients"] == 85
        assert table.at[name, "odds_ratio_per"] == pytest.approx(values.std())
        assert table.at[name, "odds_ratio"] == pytest.approx(np.exp(coefficient), rel=1e-5)
        assert table.at[name, "odds_ratio_low"] == pytest.approx(np.exp(coefficient - Z * error), rel=1e-5)
        assert table.at[name, "odds_ratio_high"] == pytest.approx(np.exp(coefficient + Z * error), rel=1e-5)
        p_values.append(2 * stats.norm.sf(abs(coefficient) / error))
    assert list(table["p_value"]) == pytest.approx(apply_holm(p_values), rel=1e-4)


def test_rank_correlations_match_the_inverse_correlation_matrix():
    table, p_values = associate(MEASURES, CLINICAL["stay_days"], COVARIATES, labels=None), []
    for name, values in MEASURES.items():
        columns = [values, CLINICAL["stay_days"], COVARIATES["age"], COVARIATES["sex"] == "M"]
        matrix = pd.concat(columns, axis=1).corr("spearman").to_numpy()
        precision = np.linalg.inv(matrix)
        partial = -precision[0, 1] / (precision[0, 0] * precision[1, 1]) ** 0.5
        assert table.at[name, "correlation"] == pytest.approx(matrix[0, 1])
        assert table.at[name, "correlation_low"] == pytest.approx(np.tanh(np.arctanh(matrix[0, 1]) - Z / 87**0.5))
        assert table.at[name, "correlation_high"] == pytest.approx(np.tanh(np.arctanh(matrix[0, 1]) + Z / 87**0.5))
        assert table.at[name, "partial_correlation"] == pytest.approx(partial)
        p_values.append(2 * stats.t.sf(abs(partial) * (86 / (1 - partial**2)) ** 0.5, 86))
    assert list(table["p_value"]) == pytest.approx(apply_holm(p_values))


def test_agreement_weights_scores_by_value_when_some_do_not_occur():
    model, reader = MEASURES["ct_score"], (CLINICAL["reader"] // 5 * 5).astype(float)
    agreement, differences = compute_reader_agreement(model, reader), model - reader
    expected = cohen_kappa_score(model.astype(int), reader.astype(int), labels=range(26), weights="quadratic")
    assert agreement.kappa.value == pytest.approx(expected)
    assert agreement.correlation.value == pytest.approx(model.corr(reader, "spearman"))
    assert agreement.scores.bias.value == pytest.approx(differences.mean())
    half_width = 1.986979 * differences.std() * (1 + 1 / 90) ** 0.5  # Student's t with 89 degrees of freedom
    assert agreement.scores.limits == pytest.approx(differences.mean() + np.array([-half_width, half_width]), abs=1e-5)

    def compute_kappa(weights):
        chance = np.outer(weights, weights) * np.subtract.outer(model.to_numpy(), reader.to_numpy()) ** 2
        return 1 - weights @ differences**2 / chance.sum()

    uniform = np.full(90, 1 / 90)  # the delta method, by finite differences
    influences = [(compute_kappa(uniform + 1e-7 * (row - uniform)) - expected) / 1e-7 for row in np.eye(90)]
    error = np.linalg.norm(influences) / 90
    assert agreement.kappa.interval == pytest.approx([expected - Z * error, expected + Z * error], abs=1e-5)


@pytest.mark.parametrize(
    ("measure", "events", "covariates", "note"),
    [
        (range(90), np.arange(90) % 10 == 0, None, "too few events (9; the model needs 10)"),
        (range(90), np.arange(90) % 7 > 0, COVARIATES, "too few patients without the event (13; the model needs 15)"),
        (range(90), np.zeros(90), None, "too few events (0"),
        (range(90), np.arange(90) > 40, None, "separation"),
        (EVENTS * (np.arange(90) % 2), EVENTS, None, "separation"),
        (range(90), EVENTS, {"intubated": EVENTS * (np.arange(90) < 20)}, "separation"),
        (np.ones(90), EVENTS, None, "the measure is constant"),
        (range(90), EVENTS, {"double": 2.0 * np.arange(90)}, "collinear"),
    ],
)
def test_unsupported_model_is_reported_and_not_fitted(measure, events, covariates, note):
    row = associate({"measure": measure}, events, covariates).loc["measure"]
    assert note in row["note"]
    assert np.isnan(row["odds_ratio"])
    assert np.isnan(row["p_value"])


@pytest.mark.parametrize("labels", [("no", "yes"), None])
def test_false_positive_rate_on_random_outcomes_is_at_most_5_percent(labels, monkeypatch):
    """Counts the analyses in which any measure is significant. The measures are correlated, as real ones are."""
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels' Holm correction calls it, which dominates the time
    rng, measures = np.random.default_rng(0), SCANS[["lesion_percent", "lesion_ml", "ct_score"]]
    outcomes = rng.random((100, 90)) < 0.35 if labels else rng.lognormal(size=(100, 90))
    tables = [associate(measures, values, COVARIATES[["age"]], labels) for values in outcomes]
    assert all(table["p_value"].notna().all() for table in tables)
    for column in ("p_value", "auc_p_value") if labels else ("p_value",):
        assert np.mean([table[column].min() < 0.05 for table in tables]) <= 0.05
