"""The manuscript tables of a study. Each caption states its method, so that the table stands alone."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from covid_jax.analysis.columns import is_numeric
from covid_jax.analysis.dataset import MEASURE_TITLES, format_level
from covid_jax.analysis.statistics import ReaderAgreement
from covid_jax.analysis.study import Study
from covid_jax.evaluation.confidence_intervals import Estimate
from covid_jax.reports.document import Table
from covid_jax.reports.rendering import format_number

MAIN_MEASURES = ("lesion_percent", "ct_score", "ground_glass_percent", "consolidation_percent")
ABBREVIATION_PATTERN = re.compile(r"\b(ards|bmi|copd|crp|ct|icu|ldh|pcr|wbc)\b")
BLANK = format_number(None)


def build_flow_table(study: Study) -> Table:
    matching = study.joined.matching
    reasons = Counter(exclusion.reason for exclusion in matching.exclusions)
    has_outcome = study.outcome.values.notna()
    counts = [("In the results or the clinical file", len(matching.matches) + reasons.total())]
    counts += [(f"Excluded: {reason[0].lower()}{reason[1:]}", count) for reason, count in reasons.items()]
    counts.append(("With a scan and clinical data", len(matching.matches)))
    if not has_outcome.all():
        counts.append((f"Excluded: {format_title(study.outcome.name)} missing", (~has_outcome).sum()))
    counts.append(("Analysed", has_outcome.sum()))
    if len(study.covariates.columns):
        counts.append(("Analysed, with all covariates", (has_outcome & study.covariates.notna().all(axis=1)).sum()))
    rule = "scan nearest to the clinical date" if matching.date_column else "first scan"
    rows = [[step, format_number(count, 0)] for step, count in counts]
    return Table("flow", f"Flow of patients. Each patient contributes one CT: the {rule}.", ["Step", "Patients"], rows)


def build_characteristics_table(study: Study) -> Table:
    """Returns Table 1. It has no p-values, which would be uncorrected tests of no hypothesis."""
    outcome = study.outcome
    groups = {"All": outcome.values.notna()}
    for value, label in enumerate(outcome.labels or ()):
        groups[f"{format_title(outcome.name)}: {label}"] = outcome.values == value
    variables = [(format_title(name), values) for name, values in study.characteristics.items()]
    variables += [(MEASURE_TITLES[name], study.measures[name]) for name in MAIN_MEASURES if name in study.measures]
    rows: list[list[str]] = []
    for title, values in variables:
        rows += _summarize_variable(title, [values[is_member] for is_member in groups.values()])
    caption = (
        f"Patient and scan characteristics{f' by {format_title(outcome.name)}' if outcome.labels else ''}. Values are "
        "the median (first to third quartile), or the number (percentage of the patients with a value)."
    )
    header = ["Characteristic", *(f"{name} (n = {is_member.sum():,})" for name, is_member in groups.items())]
    return Table("table_1", caption, header, rows)


def build_association_tables(study: Study) -> list[Table]:
    """Returns the tables that have at least one estimate."""
    associations, adjustment = study.associations, describe_adjustment(study)
    rows = [(MEASURE_TITLES[name], row) for name, row in associations.iterrows()]
    tables = []

    def add_table(name: str, caption: str, p_column: str, columns: dict[str, list[str]]) -> None:
        if test_count := associations[p_column].count():
            columns["Corrected p"] = [format_p_value(row[p_column]) for _, row in rows]
            correction = f" P-values are Holm-corrected for {test_count} measures." if test_count > 1 else ""
            caption += f"{correction} CI, confidence interval (uncorrected)."
            caption += f" {BLANK}, not estimable." if test_count < len(rows) else ""
            cells = list(zip((title for title, _ in rows), *columns.values(), strict=True))
            tables.append(Table(name, caption, ["Measure", *columns], cells))

    def format_estimates(column: str) -> list[str]:
        return [_format_estimate(get_estimate(row, column)) for _, row in rows]

    def format_counts(*columns: str) -> list[str]:
        return ["/".join(format_number(row[column], 0) for column in columns) for _, row in rows]

    if not study.outcome.labels:
        caption = f"Spearman's rank correlation (rho) of each measure with {describe_outcome(study)}."
        columns = {"n": format_counts("patients"), "Rho (95% CI)": format_estimates("correlation")}
        if len(study.covariates.columns):
            caption += f" The partial rho and its p-value are {adjustment}, on the patients with all covariates."
            columns |= {"Complete": format_counts("model_patients"), "Partial": format_estimates("partial_correlation")}
        add_table("correlations", caption, "p_value", columns)
        return tables
    caption = (
        f"Area under the ROC curve (AUC) of each measure for {describe_outcome(study)}, unadjusted, with DeLong's "
        "interval and the Mann-Whitney test. Below 0.5, lower values accompany the event."
    )
    columns = {"Events/n": format_counts("events", "patients"), "AUC (95% CI)": format_estimates("auc")}
    add_table("auc", caption, "auc_p_value", columns)
    caption = (
        f"Odds ratio (OR) for {describe_outcome(study)} per standard deviation (SD) of each measure, {adjustment}. "
        "Each row is a separate logistic regression, with Wald's interval and test."
    )
    deviations = [_format_value(row["odds_ratio_per"], _count_decimals(row["odds_ratio_per"])) for _, row in rows]
    columns = {"Events/n": format_counts("model_events", "model_patients"), "SD": deviations}
    add_table("odds_ratios", caption, "p_value", columns | {"OR (95% CI)": format_estimates("odds_ratio")})
    return tables


def build_agreement_table(agreement: ReaderAgreement) -> Table:
    scores = agreement.scores
    rows = [
        ["Quadratic-weighted kappa (95% CI)", _format_estimate(agreement.kappa)],
        ["Spearman's rho (95% CI)", _format_estimate(agreement.correlation)],
        ["Mean difference (95% CI), points", _format_estimate(scores.bias, 1)],
        ["95% limits of agreement, points", " to ".join(_format_value(limit, 1) for limit in scores.limits or ())],
    ]
    caption = (
        f"Agreement of the automatic CT score (0 to 25) with the reader's in {len(scores.prediction):,} patients. "
        "Differences are automatic minus reader. CI, confidence interval."
    )
    return Table("agreement", caption, ["Statistic", "Value"], rows)


def get_estimate(row: pd.Series, column: str) -> Estimate:
    """Returns `column` of a `row` of the associations, with the interval in COLUMN_low and COLUMN_high."""
    bounds = row.reindex([f"{column}_low", f"{column}_high"]).dropna().tolist()
    return Estimate(None if pd.isna(row[column]) else row[column], bounds or None)


def describe_outcome(study: Study) -> str:
    title, labels = format_title(study.outcome.name), study.outcome.labels
    return f"{title} ({labels[1]} versus {labels[0]})" if labels else title


def describe_adjustment(study: Study) -> str:
    names = [_format_name(name) for name in study.covariates]
    return f"adjusted for {' and '.join(filter(None, [', '.join(names[:-1]), names[-1]]))}" if names else "unadjusted"


def format_title(column: str) -> str:
    """Returns the name `column` with spaces and capitals. A name that has its own capitals, as pH, keeps them."""
    title = _format_name(column)
    return title[:1].upper() + title[1:] if column.islower() else title


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else _format_value(p_value, 3)


def _format_name(column: str) -> str:
    return ABBREVIATION_PATTERN.sub(lambda match: match[0].upper(), column.replace("_", " "))


def _summarize_variable(title: str, groups: Sequence[pd.Series]) -> Iterator[list[str]]:
    """Yields the rows of Table 1 for one variable. `groups[0]` holds all patients."""
    levels = sorted(groups[0].dropna().unique())
    if is_numeric(groups[0]) and len(levels) > 2:
        is_integer = all(level.is_integer() for level in levels)
        digits = _count_decimals(groups[0].abs().quantile(0.75))
        quartiles = [values.quantile([0.5, 0.25, 0.75]).tolist() for values in groups]
        if is_integer:  # a quartile of integers is a multiple of 0.25
            digits = min(digits, int(any(value % 1 > 0 for row in quartiles for value in row)))
        estimates = (Estimate(median, None if pd.isna(median) else bounds) for median, *bounds in quartiles)
        yield [title, *(_format_estimate(estimate, digits) for estimate in estimates)]
    else:
        is_flag = list(map(format_level, levels)) in (["0", "1"], ["no", "yes"])
        for level in levels[1:] if is_flag else levels:
            counts = [((values == level).sum(), values.count()) for values in groups]
            cells = [f"{count:,} ({count / total:.0%})" if total else BLANK for count, total in counts]
            yield [f"{title}: {'yes' if is_flag else format_level(level)}", *cells]
    if groups[0].isna().any():
        yield [f"{title}: missing", *(f"{values.isna().sum():,}" for values in groups)]


def _count_decimals(magnitude: float) -> int:
    """Returns the number of decimals that gives `magnitude` about three significant digits."""
    return sum(magnitude < limit for limit in (100, 10, 1, 0.1)) if magnitude else 1


def _format_value(value: float | None, digits: int) -> str:
    if value is None or pd.isna(value):
        return BLANK
    return format_number(round(value, digits) + 0.0, digits).replace("-", "\N{MINUS SIGN}")


def _format_estimate(estimate: Estimate, digits: int = 2) -> str:
    interval = " to ".join(_format_value(bound, digits) for bound in estimate.interval or ())
    return _format_value(estimate.value, digits) + (f" ({interval})" if interval else "")
