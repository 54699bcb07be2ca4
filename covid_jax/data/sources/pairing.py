"""Pairing images with mask files, both ground truth and another tool's predictions. Names decide, never sort order."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from covid_jax.ct.io import archives, read_raw_mask
from covid_jax.ct.io.dicom_headers import is_dicom, read_dataset
from covid_jax.ct.io.discovery import get_stem, has_supported_suffix
from covid_jax.ct.mask_decoding import decode_labels
from covid_jax.ct.masks import BINARY_FOREGROUND_VALUES, match_masks, read_mask
from covid_jax.ct.scan import Scan, Slices
from covid_jax.data.case import DatasetCase
from covid_jax.data.targets import LESION
from covid_jax.errors import UserError, format_list, translate_read_errors


def list_images(directory: Path, *, group_series: bool = True) -> list[Path]:
    """Returns the image files and zips under `directory`. With `group_series`, a DICOM directory is one item."""

    def should_descend(path: Path) -> bool:
        return not archives.is_zip(path) and not (group_series and _is_series_directory(path))

    paths = archives.walk_directory(directory, should_descend)
    with translate_read_errors(directory):
        return [path for path in paths if has_supported_suffix(path) or archives.is_directory(path) or _is_dicom(path)]


def pair_images_with_masks(
    root: Path, image_directory: Path, mask_directories: Mapping[str, Path], rename: Callable[[str], str] = str
) -> list[DatasetCase]:
    """Returns a case, named relative to `root`, for each image. A subdirectory of `image_directory` is a patient.

    `mask_directories` is keyed by target, and every image needs a lesion mask. `rename` maps image to mask names.
    """
    images = _index_by_name(image_directory, rename)
    if not (lesion_directory := mask_directories["lesion"]).is_dir():
        raise UserError(f"{lesion_directory} does not exist. It should contain the masks of {image_directory}.")
    masks = {target: find_ground_truth_masks(images, directory) for target, directory in mask_directories.items()}
    if unpaired := [path for name, path in images.items() if name not in masks["lesion"]]:
        raise UserError(
            f"These images have no mask of the same name in {lesion_directory}: {format_list(unpaired)}. "
            "Add the masks, or remove the images."
        )
    return [
        DatasetCase(
            name=path.relative_to(root).as_posix(),
            image=path,
            patient=name.split("/")[0] if "/" in name else "",
            masks={target: paths[name] for target, paths in masks.items() if name in paths},
        )
        for name, path in images.items()
    ]


def find_ground_truth_masks(images: Mapping[str, Path], directory: Path) -> dict[str, Path]:
    """Returns the masks in `directory` by their key in `images`. Each mask must be the only one of an image."""
    masks = _index_by_name(directory, group_series=False)
    matches = match_masks(images, masks.items())
    if surplus := [path for paths in matches.values() for path in paths[1:]]:
        raise UserError(f"These are second masks of one image: {format_list(surplus)}. Keep one mask for each image.")
    if orphans := sorted(set(masks.values()) - {path for (path,) in matches.values()}):
        raise UserError(
            f"These masks have no image of the same name: {format_list(orphans)}. Add the images, or remove the masks."
        )
    return {name: path for name, (path,) in matches.items()}


class MaskCandidate(NamedTuple):
    """A predicted lesion mask, which may belong to an image whose stem is `name`."""

    name: str
    path: Path
    context: Sequence[str]  # directory names, which resolve equal stems
    is_preferred: bool = False  # resolves the remaining ties


class PredictedMaskReader:
    """Reads another tool's lesion masks in `directory`. They are binary, or use the ground truth's label map."""

    def __init__(
        self, directory: Path, cases: Sequence[DatasetCase], candidates: Sequence[MaskCandidate] | None = None
    ) -> None:
        """`candidates` restricts the masks in `directory`, which otherwise is searched at any depth."""
        candidates = _list_mask_candidates(directory) if candidates is None else candidates
        self._paths = _find_predicted_masks(directory, cases, candidates)

    def __call__(self, case: DatasetCase, scan: Scan) -> dict[str, Slices]:
        """Returns the lesion mask of `case`, aligned with `scan` and keyed by target."""
        mask = read_mask(self._paths[case], scan)
        # A single label may be a binary lesion mask or a healthy patient's lungs. The other files disambiguate.
        has_single_label = len(mask.pixel_counts) == 1 and not mask.names
        if has_single_label and (not case.label_map.lesion or mask.soft_levels or self._are_all_binary):
            return {LESION.name: mask.extract_lesion()}
        return {LESION.name: mask.extract_lesion(case.label_map)}

    @cached_property
    def _are_all_binary(self) -> bool:
        """True if all files together use at most one foreground label."""
        values = set()
        for path in self._paths.values():
            raw = read_raw_mask(path)
            axial = raw.grid.to_axial(raw.layers[0].T) if raw.grid else raw.layers[0]
            labels = decode_labels(np.ascontiguousarray(axial), path, lossy=raw.lossy).labels
            values |= {1 if value in BINARY_FOREGROUND_VALUES else value for value in np.unique(labels[labels > 0])}
            if len(values) > 1:
                return False
        return True


def _list_mask_candidates(directory: Path) -> list[MaskCandidate]:
    if not directory.is_dir():
        raise UserError(f"--masks={directory} is not a directory. Pass the directory that contains the masks.")
    return [
        MaskCandidate(
            path.parent.name if get_stem(path) == "lesion" else get_stem(path), path, path.relative_to(directory).parts
        )
        for path in archives.walk_directory(directory, Path.is_dir)
        if has_supported_suffix(path) or path.suffix.lower() == ".dcm"
        if not {"lung", "kinds"} & {get_stem(path), path.parent.name}
    ]


def _find_predicted_masks(
    directory: Path, cases: Sequence[DatasetCase], candidates: Sequence[MaskCandidate]
) -> dict[DatasetCase, Path]:
    """Matches `candidates`, which are in `directory`, to `cases` by stem. Directory names resolve equal stems."""
    by_path = {mask.path: mask for mask in candidates}
    matches = match_masks((get_stem(case.image) for case in cases), ((mask.name, mask.path) for mask in candidates))
    if missing := [case.name for case in cases if get_stem(case.image) not in matches]:
        raise UserError(
            f"{directory} has no mask for {format_list(missing)}. "
            "Name each mask like its image. An image without lesions needs an empty mask."
        )
    case_by_mask: dict[Path, DatasetCase] = {}
    for case in cases:
        stem = get_stem(case.image)
        hints = {*Path(case.name).parts[:-1], case.image.parent.name, case.patient, case.scan}
        scores = {
            path: (len(hints & {*by_path[path].context}), get_stem(path) == stem, by_path[path].is_preferred)
            for path in matches[stem]
        }
        best_score = max(scores.values())
        best, *ties = (path for path, score in scores.items() if score == best_score)
        if ties:
            raise UserError(f"Several masks match {case.name}: {format_list([best, *ties])}. Keep one.")
        if (other := case_by_mask.setdefault(best, case)) != case:
            raise UserError(f"{best} matches both {other.name} and {case.name}. Give each image its own mask.")
    return {case: path for path, case in case_by_mask.items()}


def _index_by_name(
    directory: Path, rename: Callable[[str], str] = str, *, group_series: bool = True
) -> dict[str, Path]:
    """Returns the images under `directory` by their relative path without extension, after `rename`."""
    images: dict[str, Path] = {}
    # DICOM files directly in `directory` are separate images, not one series.
    for path in list_images(directory, group_series=group_series and not _is_series_directory(directory)):
        name = rename((path.parent.relative_to(directory) / get_stem(path)).as_posix())
        if images.setdefault(name, path) != path:
            raise UserError(f"{images[name]} and {path} have the same name '{name}'. Keep one of them.")
    return images


def _is_dicom(path: Path) -> bool:
    return not has_supported_suffix(path) and path.is_file() and is_dicom(path)


def _is_series_directory(directory: Path) -> bool:
    """Returns True if `directory` contains single-frame DICOM files. A multi-frame file is a scan by itself."""
    with translate_read_errors(directory):
        first = next(filter(_is_dicom, archives.list_directory(directory)), None)
        return first is not None and "PerFrameFunctionalGroupsSequence" not in read_dataset(first)
