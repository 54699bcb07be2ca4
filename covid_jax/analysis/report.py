"""Assembles the page, the tables and the figures of a study."""

from dataclasses import dataclass

from covid_jax.analysis import charts, tables
from covid_jax.analysis.dataset import MEASURE_TITLES
from covid_jax.analysis.study import Study
from covid_jax.errors import format_list
from covid_jax.reports.document import Report, Table
from covid_jax.reports.figures import Chart
from covid_jax.reports.rendering import render_template

# The stems of all files that any study writes to tables/ and figures/.
FILE_STEMS = {"flow", "table_1", "auc", "roc", "odds_ratios", "correlations", "agreement", "bland_altman"}
FILE_STEMS |= {f"distribution_{name}" for name in tables.MAIN_MEASURES}


@dataclass(frozen=True)
class Section:
    heading: str
    tables: list[Table]
    charts: list[Chart]


def build_analysis_report(study: Study) -> Report:
    sections = [
        Section("Flow of patients", [tables.build_flow_table(study)], []),
        Section("Table 1", [tables.build_characteristics_table(study)], []),
        Section("Distributions", [], charts.build_distribution_charts(study)),
        Section("Associations", tables.build_association_tables(study), charts.build_association_charts(study)),
    ]
    if agreement := study.agreement:
        agreement_charts = charts.build_agreement_charts(agreement.scores)
        sections.append(Section("Reader agreement", [tables.build_agreement_table(agreement)], agreement_charts))
    html = render_template(
        "analysis.html",
        outcome=tables.format_title(study.outcome.name),
        conclusion=format_conclusion(study),
        notes=list_notes(study),
        sections=[section for section in sections if section.tables or section.charts],
        clinical_name=study.joined.clinical.path.name,
    )
    all_charts = [chart for section in sections for chart in section.charts]
    return Report(html, all_charts, [table for section in sections for table in section.tables])


def format_conclusion(study: Study) -> str:
    """States the outcome's coding, the patient counts, and how many corrected p-values are below 0.05."""
    values, p_values = study.outcome.values, study.associations["p_value"].dropna()
    events = f", {values.sum():,.0f} with the event" if study.outcome.labels else ""
    counts = f"{tables.describe_outcome(study)}: {values.count():,} patients{events}."
    if p_values.empty:
        return f"{counts} No model was fitted."
    return (
        f"{counts} {(p_values < 0.05).sum()} of {len(p_values)} measures are associated with it at a corrected "
        f"p < 0.05, {tables.describe_adjustment(study)}."
    )


def list_notes(study: Study) -> list[str]:
    """Returns the study's notes, preceded by the exclusions and by each reason for which a model was not fitted."""
    notes = []
    if exclusions := study.joined.matching.exclusions:
        names = format_list(exclusion.patient or exclusion.detail.removesuffix(".") for exclusion in exclusions)
        notes.append(f"{len(exclusions)} patient(s) could not be matched: {names}. unmatched.csv gives the reasons.")
    for note, rows in study.associations.groupby("note", sort=False):
        if note:
            titles = format_list(map(MEASURE_TITLES.get, rows.index))
            notes.append(f"{'All measures' if len(rows) == len(study.associations) else titles}. {note}")
    return notes + study.notes
