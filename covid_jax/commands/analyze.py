"""The `analyze` command: relates the measurements of a results directory to a clinical file."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from covid_jax.analysis.dataset import JoinedTable
from covid_jax.analysis.matching import Exclusion
from covid_jax.analysis.report import FILE_STEMS, build_analysis_report, format_conclusion, list_notes
from covid_jax.analysis.study import run_study
from covid_jax.cohort.store import SUMMARY_TABLE
from covid_jax.errors import UserError
from covid_jax.utils.filesystem import PathLike, format_csv, to_absolute_path, write_atomic

log = logging.getLogger(__name__)
TABLE_FILENAMES = ("associations.csv", "joined.csv", "unmatched.csv")
REPORT_FILENAME = "report.html"
MANUSCRIPT_SUFFIXES = {".csv", ".md", ".tex", ".svg", ".png"}


def analyze(
    results: PathLike,
    clinical: PathLike,
    outcome: str,
    out: PathLike,
    *,
    covariates: str | Sequence[str] = (),
    reader_score: str | None = None,
    event: str | None = None,
) -> list[dict[str, Any]]:
    """Writes joined.csv, unmatched.csv, associations.csv, report.html, tables/ and figures/ into `out`.

    Args:
        results: An output directory of `predict`, or its summary.csv.
        clinical: A CSV or .xlsx file with a patient id column.
        outcome: The column with a binary or numeric outcome.
        out: The output directory. An earlier analysis in it is replaced.
        covariates: The columns to adjust for, as a sequence or separated by commas.
        reader_score: The column with a reader's CT score, from 0 to 25.
        event: The values of `outcome` that count as the event, separated by commas.

    Returns:
        The rows of associations.csv. An undefined value is None.
    """
    results_path, clinical_path, output_directory = (Path(path).expanduser() for path in (results, clinical, out))
    summary_path = results_path / SUMMARY_TABLE if results_path.is_dir() else results_path
    _check_output_directory(output_directory, [summary_path, clinical_path])
    if isinstance(covariates, str):
        covariates = [name.strip() for name in covariates.split(",") if name.strip()]
    joined = JoinedTable.read(summary_path, clinical_path, [outcome, *covariates, *filter(None, [reader_score])])
    study = run_study(joined, outcome, None if event is None else str(event), covariates, reader_score)
    report = build_analysis_report(study)
    associations = study.associations.rename_axis("measure").reset_index()
    rows = associations.astype(object).where(associations.notna(), None).to_dict("records")
    unmatched = [exclusion._asdict() for exclusion in joined.matching.exclusions]
    contents = [format_csv(rows), format_csv(joined.build_rows(study.clinical_values, study.outcome))]
    contents.append(format_csv(unmatched) if unmatched else ",".join(Exclusion._fields) + "\r\n")
    for filename, content in zip(TABLE_FILENAMES, contents, strict=True):
        write_atomic(output_directory / filename, content)
    for path in _list_manuscript_files(output_directory):
        path.unlink()  # an earlier analysis may have had tables or figures that this one lacks
    report.write(report_path := to_absolute_path(output_directory / REPORT_FILENAME))
    for note in list_notes(study):
        log.warning(note)
    log.info(f"{format_conclusion(study)}\nReport: {report_path}")
    return rows


def _list_manuscript_files(directory: Path) -> list[Path]:
    """Returns the files in tables/ and figures/ of `directory` whose names an analysis can write."""
    paths = [*directory.glob("tables/*"), *directory.glob("figures/*")]
    return [path for path in paths if path.stem in FILE_STEMS and path.suffix in MANUSCRIPT_SUFFIXES]


def _check_output_directory(directory: Path, input_paths: Sequence[Path]) -> None:
    """Raises UserError if writing into `directory` would replace an input, or a file of another origin."""
    existing = [path for name in (*TABLE_FILENAMES, REPORT_FILENAME) if (path := directory / name).exists()]
    existing += _list_manuscript_files(directory)
    is_analysis = bool(existing) and existing[0].read_bytes().startswith(b"measure,patients,")
    for path in existing:
        if not is_analysis or path.resolve() in [input_path.resolve() for input_path in input_paths]:
            raise UserError(f"--out is {directory}, where {path.name} would be overwritten. Use another directory.")
