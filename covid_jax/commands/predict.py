"""The `predict` command."""

import os
from collections.abc import Sequence
from pathlib import Path

from covid_jax.cohort.jobs import find_jobs
from covid_jax.cohort.options import CaseOptions, PredictOptions, normalize_overrides, select_outputs
from covid_jax.cohort.pipeline import resolve_output_directory, run_pipeline
from covid_jax.cohort.record import TableRow
from covid_jax.ct.geometry import NumberList
from covid_jax.utils.filesystem import PathLike


def predict(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    model: PathLike | Sequence[PathLike] | None = None,
    classifier: PathLike | None = None,
    threshold: float | None = None,
    step: int | str | None = None,
    config: PathLike | None = None,
    ids: bool = False,
    redo: bool = False,
    dicom_seg: bool = False,
    slicer: bool = False,
    probabilities: bool = False,
    to_hu: NumberList = None,
    orientation: str | None = None,
    spacing: NumberList = None,
) -> list[TableRow]:
    """Segments and measures scans, and writes their masks, reports and cohort table.

    Args:
        inputs: Scans, directories or zip archives of scans, or manifests (CSV or .xlsx).
        out: The local results directory. Its finished cases are reused, unless `redo` is set, and keep the options of
            earlier calls.
        model, classifier, threshold, step, config: As for `load_model`.
        ids: Adds the patient, date, UIDs, age and sex from DICOM headers to summary.csv.
        dicom_seg, probabilities: Also writes a DICOM SEG, or the lesion probability map, for each case.
        slicer: Also writes each volume and one segmentation of it, which 3D Slicer opens and can correct in place.
        to_hu, orientation, spacing: Header overrides: (slope, intercept), axis codes such as "LPS", and millimetres.
            The value "header" removes the override of an earlier call.

    Returns:
        The summary.csv row of each scan. A bad scan has the status "failed", and does not stop the others.
    """
    paths = [Path(path).expanduser() for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    directory = resolve_output_directory(out, paths)
    overrides = normalize_overrides({"to_hu": to_hu, "orientation": orientation, "spacing": spacing})
    outputs = select_outputs(dicom_seg=dicom_seg, probabilities=probabilities, slicer=slicer)
    options = PredictOptions(CaseOptions(overrides, outputs), ids=ids, redo=redo)
    model_kwargs = {"model": model, "classifier": classifier, "threshold": threshold, "step": step, "config": config}
    return run_pipeline(find_jobs(paths, directory.resolve()), directory, options, **model_kwargs)
