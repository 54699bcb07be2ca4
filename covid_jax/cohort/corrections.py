"""The mask files of a case directory: which mask each one holds, and which of them are the user's corrections."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from covid_jax.cohort import slicer
from covid_jax.cohort.record import CaseRecord
from covid_jax.ct import io
from covid_jax.ct.io.discovery import get_stem
from covid_jax.ct.masks import read_mask
from covid_jax.ct.output_segments import OUTPUT_SEGMENTS
from covid_jax.ct.scan import Scan, Slices
from covid_jax.errors import UserError, format_list, translate_read_errors
from covid_jax.quantification.external_masks import read_edited_masks
from covid_jax.utils import filesystem

# Every case accepts a correction of these masks, and also of any custom target that its model outputs.
STANDARD_MASK_NAMES = tuple(dict.fromkeys(segment.mask_name for segment in OUTPUT_SEGMENTS))
# Editors append their own extension, as in lesion.nii.gz.seg.nrrd. Detached headers have .raw or .img data files.
VOLUME_NAME_PATTERN = re.compile(r"(.+?)(\.(nii|gz|seg|nrrd|nhdr|mha|mhd|hdr|img|raw|zraw|dcm))+", re.IGNORECASE)


def hash_mask_files(record: CaseRecord, case_directory: Path) -> dict[str, str]:
    """Returns the SHA-256 of each mask file, generated or not, by its path relative to `case_directory`."""
    return {name: filesystem.hash_file(case_directory / name) for name in _list_mask_files(record, case_directory)}


def hash_edited_files(record: CaseRecord, case_directory: Path) -> dict[str, str]:
    """Returns the items of `hash_mask_files` that differ from the generated files."""
    return dict(hash_mask_files(record, case_directory).items() - record.written_hashes.items())


def is_stale(record: CaseRecord, case_directory: Path) -> bool:
    """Returns True if a mask file has changed since `record.measurements` were computed."""
    return not hash_mask_files(record, case_directory).items() <= record.measured_hashes.items()


def has_missing_files(record: CaseRecord, case_directory: Path) -> bool:
    return not all((case_directory / name).exists() for name in record.written_hashes | record.measured_hashes)


def find_corrections(record: CaseRecord, case_directory: Path) -> dict[str, Path]:
    """Returns the file, or directory of PNG files, that corrects each mask. Raises UserError if two compete."""
    mask_names_by_file, sources = _list_mask_files(record, case_directory), defaultdict(set)
    for name in hash_edited_files(record, case_directory):
        source = name.partition("/")[0]
        for mask_name in mask_names_by_file.get(name, ()):
            sources[mask_name].add(_get_header_name(case_directory, source))
    for mask_name, names in sources.items():
        if len(names) > 1:
            raise UserError(
                f"{case_directory} has several corrections of the {mask_name} mask: {format_list(sorted(names))}. "
                "Move all but one out of the directory."
            )
    return {mask_name: case_directory / name for mask_name, (name,) in sources.items()}


def find_generated_masks(case_directory: Path, mask_names: Iterable[str]) -> dict[str, Path]:
    """Returns NAME.nii.gz or the directory NAME of PNG files, for each of `mask_names` that has one."""
    paths = {name: (case_directory / f"{name}.nii.gz", case_directory / name) for name in mask_names}
    return {
        name: file if file.is_file() else directory
        for name, (file, directory) in paths.items()
        if file.is_file() or any(directory.glob("[!.]*.png"))
    }


def list_ignored_files(record: CaseRecord, case_directory: Path) -> list[str]:
    """Returns the user's files that could be meant as a correction, but whose name or format matches no mask."""
    known, mask_names = {*record.written_hashes, *_list_mask_files(record, case_directory)}, list_mask_names(record)
    paths = [path for name in ("", *mask_names) for path in _list_files(case_directory / name)]
    return [
        name
        for path in paths
        if (name := path.relative_to(case_directory).as_posix()) not in known
        if get_stem(path) != get_stem(Path(slicer.CT_FILENAME))  # Slicer offers to save the CT too, as ct.nrrd
        if _is_volume(path) or (io.is_image_file(path) and Path(name).parts[0].partition(".")[0] in mask_names)
    ]


def list_mask_names(record: CaseRecord) -> list[str]:
    """Returns the names of the masks that can be corrected."""
    return list(dict.fromkeys((*STANDARD_MASK_NAMES, *record.mask_names)))


def read_case_masks(paths: Mapping[str, Path], scan: Scan) -> dict[str, Slices]:
    """Reads `paths`, which are from `find_corrections` or `find_generated_masks`, onto the grid of `scan`."""
    combined = {name: path for name, path in paths.items() if path.name == slicer.SEGMENTATION_FILENAME}
    separate = {name: path for name, path in paths.items() if name not in combined}
    masks = read_edited_masks({name: path for name, path in separate.items() if name in STANDARD_MASK_NAMES}, scan)
    masks |= {name: _read_custom_mask(path, scan) for name, path in separate.items() if name not in masks}
    for path in set(combined.values()):
        masks |= slicer.read_segmentation(path, scan, combined)
    return masks


def read_summary(case_directory: Path) -> dict[str, Any]:
    with translate_read_errors(path := case_directory / "summary.json"):
        return json.loads(path.read_bytes())


def _list_mask_files(record: CaseRecord, case_directory: Path) -> dict[str, list[str]]:
    """Returns the names of the masks that each file holds, by its path relative to `case_directory`."""
    mask_names, files = {name.casefold(): name for name in list_mask_names(record)}, {}
    for path in _list_files(case_directory):
        if path.name == slicer.SEGMENTATION_FILENAME and "slicer" in record.options.outputs:
            files[path.name] = [name for name in slicer.SEGMENTATION_MASK_NAMES if name in record.mask_names]
        elif (match := VOLUME_NAME_PATTERN.fullmatch(path.name)) and match[1].casefold() in mask_names:
            files[path.name] = [mask_names[match[1].casefold()]]
    for name in mask_names.values():
        files |= {f"{name}/{path.name}": [name] for path in (case_directory / name).glob("[!.]*.png")}
    return files


def _list_files(directory: Path) -> list[Path]:
    return list(filter(Path.is_file, filesystem.list_visible_entries(directory))) if directory.is_dir() else []


def _is_volume(path: Path) -> bool:
    return io.is_volume_file(path) or path.suffix.lower() in {".dcm", ".mrb"}


def _get_header_name(case_directory: Path, name: str) -> str:
    """Returns the name of the detached header whose data file is `name`, or else `name`."""
    headers = filter(io.is_volume_file, _list_files(case_directory))
    return next((path.name for path in headers if case_directory / name in io.list_content_files(path)[1:]), name)


def _read_custom_mask(path: Path, scan: Scan) -> Slices:
    """Returns the labels as they were saved, since only the model's config defines a custom target's classes."""
    mask = scan.create_empty_mask()
    for output, labels in zip(mask, read_mask(path, scan).labels, strict=True):
        output[:] = np.minimum(labels, np.uint8(255))
    return mask
