"""Associations of the measures with an outcome, and agreement with a reader. docs/analysis.md gives the methods."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats
from statsmodels.discrete.discrete_model import Logit
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.inter_rater import cohens_kappa
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.nonparametric import rank_compare_2indep

from covid_jax.analysis.dataset import Outcome
from covid_jax.evaluation.confidence_intervals import MIN_PATIENT_COUNT, Agreement, Estimate

MIN_MODEL_COUNT = 10  # patients for a correlation; patients in the smaller outcome group for a logistic model
MIN_COUNT_PER_COEFFICIENT = 5
# Newton's method needs about 10. Under separation it diverges, until rounding ends it after more than 30.
MAX_NEWTON_ITERATIONS = 25
BINARY_COLUMNS = (
    *("patients", "events", "auc", "auc_low", "auc_high", "auc_p_value", "model_patients", "model_events"),
    *("odds_ratio_per", "odds_ratio", "odds_ratio_low", "odds_ratio_high", "p_value", "uncorrected_p_value", "note"),
)
CONTINUOUS_COLUMNS = (
    *("patients", "correlation", "correlation_low", "correlation_high", "model_patients", "partial_correlation"),
    *("p_value", "uncorrected_p_value", "note"),
)

Fields = dict[str, float | str]  # some columns of one row of associations.csv


@dataclass(frozen=True)
class ReaderAgreement:
    scores: Agreement  # `prediction` is `ct_score`, and `ground_truth` is the reader's score
    kappa: Estimate  # with quadratic weights
    correlation: Estimate  # Spearman's


def compute_associations(measures: pd.DataFrame, outcome: Outcome, covariates: pd.DataFrame) -> pd.DataFrame:
    """Returns the table of associations.csv, indexed by measure. An undefined value is NaN, and `note` says why.

    All arguments have one row for each patient. Each estimate uses the patients who have the values that it needs.
    """
    rows = {}
    for name, measure in measures.items():
        is_known = measure.notna() & outcome.values.notna()
        is_complete = is_known & covariates.notna().all(axis=1)
        estimate, fit = (_estimate_auc, _fit_logistic_model) if outcome.labels else (_correlate, _fit_rank_model)
        design = _build_design_matrix(measure[is_complete], covariates[is_complete])
        rows[name] = estimate(measure[is_known].to_numpy(), outcome.values[is_known].to_numpy())
        rows[name] |= fit(design, outcome.values[is_complete].to_numpy())
    table = pd.DataFrame(list(rows.values()), list(rows), BINARY_COLUMNS if outcome.labels else CONTINUOUS_COLUMNS)
    table["p_value"], table["note"] = _correct_p_values(table["uncorrected_p_value"]), table["note"].fillna("")
    if outcome.labels:
        table["auc_p_value"] = _correct_p_values(table["auc_p_value"])
    return table


def compute_reader_agreement(ct_scores: pd.Series, reader_scores: pd.Series) -> ReaderAgreement | None:
    """Returns None if fewer than `MIN_MODEL_COUNT` patients have both scores, or if either score is constant."""
    pairs = pd.concat([ct_scores, reader_scores], axis=1, keys=["model", "reader"]).dropna()
    if len(pairs) < MIN_MODEL_COUNT or pairs.nunique().min() < 2:
        return None
    levels, (model, reader) = np.unique(pairs), pairs.to_numpy().T
    counts = stats.contingency.crosstab(model, reader, levels=(levels, levels)).count
    with np.errstate(all="ignore"):  # identical scores have no variance
        kappa = cohens_kappa(counts, weights=levels, wt="quadratic")
    interval = np.clip([kappa.kappa_low, kappa.kappa_upp], -1, 1).tolist() if kappa.kappa < 1 else None
    return ReaderAgreement(
        Agreement(model, reader), Estimate(float(kappa.kappa), interval), _estimate_rank_correlation(model, reader)
    )


def _correct_p_values(p_values: pd.Series) -> pd.Series:
    """Applies Holm's correction over the values that are not NaN."""
    tested = p_values.dropna().astype(float)
    corrected = multipletests(tested, method="holm")[1] if len(tested) else []
    return pd.Series(corrected, tested.index, dtype=float)


def _build_design_matrix(measure: pd.Series, covariates: pd.DataFrame) -> np.ndarray:
    """Returns (patients, coefficients): `measure`, then the numeric covariates and the categories' indicators."""
    indicators = pd.get_dummies(covariates, drop_first=True) if len(covariates.columns) else covariates
    return np.column_stack([measure, indicators.to_numpy(float)])


def _find_design_problem(design: np.ndarray, count: int, unit: str) -> str:
    """Returns why `count` observations of `unit` do not support a model of `design`, or ""."""
    if count < (required_count := max(MIN_MODEL_COUNT, MIN_COUNT_PER_COEFFICIENT * design.shape[1])):
        return f"Not fitted: too few {unit} ({count}; the model needs {required_count})."
    if not np.ptp(design[:, 0]):
        return "Not fitted: the measure is constant."
    if not np.ptp(design, axis=0).all() or np.linalg.matrix_rank(stats.zscore(design)) < design.shape[1]:
        return "Not fitted: a covariate is constant, or is collinear with the measure or another covariate."
    return ""


def _estimate_auc(measure: np.ndarray, events: np.ndarray) -> Fields:
    """Returns the AUC with DeLong's interval on the logit scale, and the Mann-Whitney test."""
    positives, negatives = measure[events == 1], measure[events == 0]
    fields: Fields = {"patients": len(measure), "events": len(positives)}
    if min(len(positives), len(negatives)) < MIN_PATIENT_COUNT or not np.ptp(measure):
        return fields
    with np.errstate(all="ignore"):  # groups that do not overlap have no variance
        comparison = rank_compare_2indep(positives, negatives)  # its Brunner-Munzel variance equals DeLong's
    auc = comparison.prob1
    fields |= {"auc": auc, "auc_p_value": stats.mannwhitneyu(positives, negatives).pvalue}
    if 0 < auc < 1:
        logits = stats.norm.interval(0.95, special.logit(auc), np.sqrt(comparison.var_prob) / (auc * (1 - auc)))
        fields["auc_low"], fields["auc_high"] = special.expit(logits)
    return fields


def _fit_logistic_model(design: np.ndarray, events: np.ndarray) -> Fields:
    """Returns the odds ratio for one standard deviation of `design[:, 0]`, with Wald's interval and test."""
    event_count = int(events.sum())
    fields: Fields = {"model_patients": len(events), "model_events": event_count}
    smaller_group = min((event_count, "events"), (len(events) - event_count, "patients without the event"))
    if problem := _find_design_problem(design, *smaller_group):
        return fields | {"note": problem}
    predictors = np.column_stack([stats.zscore(design, ddof=1), np.ones(len(design))])
    try:
        with warnings.catch_warnings(action="ignore"):  # about separation, which the note reports
            fit = Logit(events, predictors).fit(maxiter=MAX_NEWTON_ITERATIONS, disp=False)
    except np.linalg.LinAlgError:
        fit = None
    if fit is None or not fit.mle_retvals["converged"]:
        return fields | {"note": "Not fitted: separation. The measure or a covariate predicts some outcomes perfectly."}
    fields["odds_ratio_low"], fields["odds_ratio_high"] = np.exp(fit.conf_int()[0])
    fields |= {"odds_ratio": np.exp(fit.params[0]), "odds_ratio_per": design[:, 0].std(ddof=1)}
    return fields | {"uncorrected_p_value": fit.pvalues[0]}


def _estimate_rank_correlation(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Returns Spearman's correlation with Fisher's interval."""
    result = stats.pearsonr(stats.rankdata(first), stats.rankdata(second))
    return Estimate(float(result.statistic), [float(bound) for bound in result.confidence_interval()])


def _correlate(measure: np.ndarray, outcome: np.ndarray) -> Fields:
    fields: Fields = {"patients": len(measure)}
    if len(measure) >= MIN_MODEL_COUNT and np.ptp(measure) and np.ptp(outcome):
        estimate = _estimate_rank_correlation(measure, outcome)
        values = [estimate.value or 0.0, *(estimate.interval or ())]
        fields |= dict(zip(("correlation", "correlation_low", "correlation_high"), values, strict=True))
    return fields


def _fit_rank_model(design: np.ndarray, outcome: np.ndarray) -> Fields:
    """Returns Spearman's partial correlation of `design[:, 0]` with `outcome`, given the other columns."""
    fields: Fields = {"model_patients": len(outcome)}
    ranks, outcome_ranks = stats.rankdata(design, axis=0), stats.rankdata(outcome)
    if problem := _find_design_problem(ranks, len(outcome), "patients"):
        return fields | {"note": problem}
    predictors = np.column_stack([ranks, np.ones(len(ranks))])
    residuals = [OLS(values, predictors[:, 1:]).fit().resid for values in (ranks[:, 0], outcome_ranks)]
    if np.allclose(residuals[1], 0, atol=1e-6):
        return fields | {"note": "Not fitted: the outcome is constant, or the covariates determine it."}
    fields["partial_correlation"] = stats.pearsonr(*residuals).statistic
    return fields | {"uncorrected_p_value": OLS(outcome_ranks, predictors).fit().pvalues[0]}
