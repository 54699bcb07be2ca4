"""Computes one case from its record and its scan, with a model or from the masks on disk, and commits its files."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from covid_jax.cohort import corrections, follow_up, outputs, slicer, training_set
from covid_jax.cohort.record import CaseRecord
from covid_jax.cohort.store import ResultsStore
from covid_jax.cohort.table import flatten_summary
from covid_jax.ct.io.discovery import ScanSource
from covid_jax.ct.scan import Scan
from covid_jax.errors import UserError, format_list
from covid_jax.quantification.external_masks import merge_masks, read_external_masks
from covid_jax.quantification.lungs import NO_SPACING_WARNING
from covid_jax.quantification.result import (
    EXTERNAL_SOURCE,
    SYNTHETIC_CLASSIFIER_WARNING,
    SYNTHETIC_SEGMENTER_WARNING,
    PredictionResult,
)
from covid_jax.reports.scan import create_thumbnails

if TYPE_CHECKING:
    from covid_jax.inference.classifier import Classifier
    from covid_jax.inference.model import Model

# The keys and warnings of summary.json that come from the segmenter, and therefore survive a mask correction.
SEGMENTER_SUMMARY_KEYS = ("model", "lung_model", "threshold")
SEGMENTER_WARNINGS = (SYNTHETIC_SEGMENTER_WARNING,)
MISSING_CLASSIFIER_WARNING = "The case was recomputed, but its classifier was not found. Pass --classifier again."


class UnsupportedOutputError(UserError):
    """An optional file cannot be written for this scan. The case was committed without it."""


def predict_case(
    store: ResultsStore,
    record: CaseRecord,
    source: ScanSource,
    scan: Scan,
    mask_paths: Mapping[str, Path],
    model: "Model",
    classifier: "Classifier | None",
) -> CaseRecord:
    """Runs `model` on `scan` with `record.options`, and commits the case. Corrections override the prediction.

    `mask_paths` are the external masks of this call. Those of earlier calls are read from the case directory.
    """
    directory, options = store.path / record.name, record.options
    external_paths = corrections.find_generated_masks(directory, options.mask_hashes) | dict(mask_paths)
    if missing := sorted(options.mask_hashes.keys() - external_paths.keys()):
        raise UserError(f"{directory} no longer has its external {missing[0]} mask. Pass that mask again.")
    edited_hashes = corrections.hash_edited_files(record, directory)
    edited = corrections.read_case_masks(corrections.find_corrections(record, directory), scan)
    external = read_external_masks(external_paths, scan, options.lesion_values or None)
    keep_probabilities = "probabilities" in options.outputs
    result = model.predict_scan(
        scan, record.name, external, edited, keep_probabilities=keep_probabilities, classifier=classifier
    )
    if not record.corrected and edited_hashes.items() <= record.measured_hashes.items():
        result.summary["corrected"] = False  # the kept masks are unchanged since they were measured as uncorrected
    return _commit_result(store, replace(record, measured_hashes=edited_hashes), result, source, edited)


def remeasure_case(
    store: ResultsStore, record: CaseRecord, source: ScanSource, classifier: "Classifier | None"
) -> CaseRecord:
    """Recomputes the measurements from the masks in the case directory, without a segmenter, and commits the case."""
    directory, scan = store.path / record.name, source.read(record.options.parse_overrides())
    edited_hashes = corrections.hash_edited_files(record, directory)
    edited = corrections.read_case_masks(corrections.find_corrections(record, directory), scan)
    paths = corrections.find_generated_masks(directory, set(corrections.list_mask_names(record)) - edited.keys())
    if missing := [name for name in ("lesion", "lung") if name not in paths and name not in edited]:
        raise UserError(f"{directory} has no {missing[0]} mask. Pass its scan as an input to predict it again.")
    if record.measurements.get("lobes_from") != EXTERNAL_SOURCE:
        paths.pop("lobes", None)  # estimated again, from the corrected lungs
    masks, warnings = merge_masks(scan, corrections.read_case_masks(paths, scan) | edited, edited)
    summary = corrections.read_summary(directory)
    provenance = {key: summary[key] for key in SEGMENTER_SUMMARY_KEYS if key in summary}
    warnings += [warning for warning in summary["warnings"] if warning in SEGMENTER_WARNINGS]
    warnings += [SYNTHETIC_CLASSIFIER_WARNING] if classifier and classifier.weights.is_synthetic else []
    result = PredictionResult.from_masks(scan, masks, record.name, provenance | {"corrected": bool(edited)}, warnings)
    if classifier:
        classification, explanation = classifier.classify_scan(scan, masks["lesion"], masks["lung"])
        result = replace(result, summary=result.summary | classification, explanation=explanation)
    return _commit_result(store, replace(record, measured_hashes=edited_hashes), result, source, edited)


def _commit_result(
    store: ResultsStore, record: CaseRecord, result: PredictionResult, source: ScanSource, edited: Collection[str]
) -> CaseRecord:
    """Writes the files of `result` and commits them. A DICOM SEG error is raised afterwards, so the masks are kept."""
    staging, summary, options = store.create_staging_directory(record.name), result.summary, record.options
    if result.probabilities is None:
        _copy_probabilities(record, store.path / record.name, staging)
    if options.classifier_id and "classifier" not in summary:
        summary["warnings"].append(MISSING_CLASSIFIER_WARNING)
    record = replace(record, warnings=[warning for warning in summary["warnings"] if warning != NO_SPACING_WARNING])
    if source.skipped:
        summary["warnings"].append(f"Skipped: {format_list(source.skipped)}.")
    if "slicer" in options.outputs:
        summary["warnings"] += slicer.write_slicer_files(result.scan, result.masks, staging)
    seg_error = None
    try:
        summary["warnings"] += outputs.write_dicom_seg(result, staging) if "dicom_seg" in options.outputs else []
    except UserError as error:
        seg_error, options = error, replace(options, outputs=sorted({*options.outputs} - {"dicom_seg"}))
    follow_up.save_slices(staging, outputs.write_case_outputs(result, staging))
    if summary["corrected"]:
        training_set.write_training_copy(result, edited, staging)
    record = replace(record, options=replace(options, classifier_id=summary.get("classifier", "")))
    record = replace(record, measurements=flatten_summary(summary), thumbnails=create_thumbnails(result))
    mask_names = sorted({*record.mask_names, *result.masks})
    record = store.commit_case(replace(record, corrected=summary["corrected"], mask_names=mask_names, report_header=""))
    if seg_error:
        raise UnsupportedOutputError(str(seg_error))
    return record


def _copy_probabilities(record: CaseRecord, case_directory: Path, staging: Path) -> None:
    """Keeps the probability map, the only output that cannot be derived from the masks."""
    for name in record.written_hashes:
        if name == "probability.nii.gz" or name.startswith("probability/"):
            (staging / name).parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copy2(case_directory / name, staging / name)
