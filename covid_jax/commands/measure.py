"""The `measure` command."""

from collections.abc import Sequence
from pathlib import Path

from covid_jax.cohort.jobs import Job
from covid_jax.cohort.options import CaseOptions, PredictOptions, normalize_overrides, select_outputs
from covid_jax.cohort.pipeline import resolve_output_directory, run_pipeline
from covid_jax.cohort.record import TableRow
from covid_jax.ct.geometry import NumberList
from covid_jax.ct.io.discovery import find_single_scan
from covid_jax.utils.filesystem import PathLike


def measure(
    scan: PathLike,
    out: PathLike,
    *,
    lesion: PathLike,
    lung: PathLike | None = None,
    lobes: PathLike | None = None,
    kinds: PathLike | None = None,
    lesion_values: str | Sequence[int] | None = None,
    model: PathLike | Sequence[PathLike] | None = None,
    ids: bool = False,
    redo: bool = False,
    dicom_seg: bool = False,
    slicer: bool = False,
    to_hu: NumberList = None,
    orientation: str | None = None,
    spacing: NumberList = None,
) -> list[TableRow]:
    """Measures `scan` with external masks. The outputs, return value and other arguments are those of `predict`.

    `lesion`, `lung`, `lobes` and `kinds` are paths of masks; `model` supplies those that are omitted. `lesion_values`
    selects the labels that count as lesion if `lesion` has several.
    """
    path = Path(scan).expanduser()
    directory = resolve_output_directory(out, [path])
    overrides = normalize_overrides({"to_hu": to_hu, "orientation": orientation, "spacing": spacing})
    masks = {"lesion": lesion, "lung": lung, "lobes": lobes, "kinds": kinds}
    job = Job(find_single_scan(path), {name: Path(mask).expanduser() for name, mask in masks.items() if mask})
    labels = lesion_values if isinstance(lesion_values, str) else ",".join(map(str, lesion_values or ()))
    outputs = select_outputs(dicom_seg=dicom_seg, slicer=slicer)
    options = PredictOptions(CaseOptions(overrides, outputs, lesion_values=labels), ids=ids, redo=redo)
    return run_pipeline([job], directory, options, model=model)
