"""Exports the corrected cases of a results directory as a training set."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from covid_jax.cohort.record import CaseRecord, TableRow
from covid_jax.cohort.table import get_stated_patient, resolve_patient_keys
from covid_jax.ct.intensity import window
from covid_jax.ct.io import image_files, nifti
from covid_jax.ct.scan import Grid, Volume
from covid_jax.quantification.result import PredictionResult
from covid_jax.utils import filesystem

TRAINING_DIRECTORY = "training"
IMAGE_PREFIXES = f"{TRAINING_DIRECTORY}/image.", f"{TRAINING_DIRECTORY}/image/"  # of a volume, and of PNG files
FILE_STEMS = {"image": "image", "mask": "lesion", "lung": "lung", "kinds": "kinds"}  # by manifest column


def write_training_copy(result: PredictionResult, edited_names: Collection[str], case_directory: Path) -> None:
    """Writes the scan and its masks as measured, so that training needs neither the input nor its header overrides.

    Kinds and custom targets are included only if in `edited_names`: a model learns nothing from its own prediction.
    """
    scan, directory = result.scan, case_directory / TRAINING_DIRECTORY
    masks = {name: result.masks[name] for name in {"lesion", "lung", *edited_names} - {"lobes"}}
    if isinstance(scan, Volume):
        grid = Grid.from_axial_spacing(scan.grid.spacing.tolist(), scan.hu.shape)
        for name, slices in {"image": scan.hu, **masks}.items():
            nifti.write_volume(directory / f"{name}.nii.gz", np.asarray(slices), grid)
        return
    for index, stem in enumerate(scan.get_slice_names()):
        images = {"image": window(scan.hu[index])} | {name: mask[index] for name, mask in masks.items()}
        images["lung"] = (images["lung"] > 0).view(np.uint8)
        for name, image in images.items():
            filesystem.write_atomic(directory / name / f"{stem}.png", image_files.encode_png(image))


def build_manifest_rows(records: Sequence[CaseRecord]) -> list[TableRow]:
    """Returns the rows of manifest.csv. A patient whose id is not in summary.csv is named after their first case."""
    patient_keys = resolve_patient_keys(records)
    patient_names = {patient_keys[case.name]: stated.name for case in records if (stated := get_stated_patient(case))}
    # A header's patient ID is ignored if all scans share it, as after some anonymizers.
    has_distinct_ids = len({record.source.patient_hash for record in records} - {""}) > 1
    rows = []
    for record in (record for record in records if record.corrected and not record.source.is_superseded):
        source, generated, key = record.source, record.written_hashes, patient_keys[record.name]
        if not key or not (has_distinct_ids or key in patient_names):
            key = source.study_hash or source.fingerprint
        patient = patient_names.setdefault(key, record.name)
        stems = FILE_STEMS | {name: name for name in record.mask_names if name not in {*FILE_STEMS.values(), "lobes"}}
        for image_path in sorted(path for path in generated if path.startswith(IMAGE_PREFIXES)):
            paths = {column: image_path.replace("image", stem, 1) for column, stem in stems.items()}
            row = {column: f"./{record.name}/{path}" if path in generated else "" for column, path in paths.items()}
            rows.append(row | {"patient": patient, "scan": record.name})
    return rows
