"""Reads NRRD and MetaImage files with SimpleITK, including 3D Slicer segmentations (.seg.nrrd)."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from covid_jax.ct.geometry import LPS_TO_RAS, Grid
from covid_jax.ct.io import archives
from covid_jax.ct.io.raw import RawImage, RawMask, check_affine, downcast_labels, split_into_slabs
from covid_jax.ct.label_names import resolve_coded_name
from covid_jax.ct.scan import check_size
from covid_jax.errors import UserError, translate_read_errors

if TYPE_CHECKING:
    from SimpleITK import Image

DATA_FILE_PATTERN = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)
NDIMS_PATTERN = re.compile(rb"^NDims *= *[1-5]\s*$", re.MULTILINE)


def read_image(path: Path) -> RawImage:
    image, grid = _load_image(path)
    if image.GetNumberOfComponentsPerPixel() > 1:
        raise UserError(f"{path} has several components per voxel. Expected a 3D grayscale volume.")
    return RawImage(path, (slab[..., 0] for slab in _copy_slabs(image, grid)), grid)


def read_mask(path: Path) -> RawMask:
    image, grid = _load_image(path)
    layers = np.moveaxis(np.concatenate([downcast_labels(slab) for slab in _copy_slabs(image, grid)]), -1, 0)
    with translate_read_errors(path, IndexError):  # a segment's layer or value may be out of range
        segments = _parse_segments(image)
        if len(layers) > 1 and not segments:
            raise UserError(f"{path} has several components per voxel and no segments. Save it as a label map.")
        cropped = bool(segments) or path.name.lower().endswith(".seg.nrrd")
        if len(layers) == 1:
            return RawMask([layers[0]], grid, {value: name for _, value, name in segments}, cropped)
        # Values are unique only within a layer, so segments are renumbered from 1 in list order.
        tables = np.zeros((len(layers), 2**16), np.min_scalar_type(len(segments)))
        for number, (layer_index, value, _) in enumerate(segments, start=1):
            tables[layer_index, value] = number
        names = {number: name for number, (*_, name) in enumerate(segments, start=1)}
        stored_values = {number: value for number, (_, value, _) in enumerate(segments, start=1)}
        renumbered = [table[layer] for table, layer in zip(tables, layers, strict=True)]
        return RawMask(renumbered, grid, names, cropped, stored_values=stored_values)


def list_data_files(path: Path) -> list[Path]:
    """Returns the data file that the header `path` refers to, if any. It must be in the header's directory."""
    with translate_read_errors(path), archives.open_file(path) as file:
        match = DATA_FILE_PATTERN.search(header := file.read(2**16))
    if path.suffix.lower() in {".mha", ".mhd"} and not NDIMS_PATTERN.search(header):  # ITK would crash
        raise UserError(f"{path} has no valid NDims in its header. If it is damaged, copy it again.")
    if not match or match[1].upper() == b"LOCAL":
        return []
    name = os.fsdecode(match[1]).removeprefix("./")
    if Path(name).name != name or not archives.is_file(path.parent / name):
        raise UserError(f"{path} refers to the data file '{name[:80]}', which is not in its directory. Copy it there.")
    return [path.parent / name]


def _load_image(path: Path) -> tuple["Image", Grid]:
    import SimpleITK

    reader, is_nrrd = SimpleITK.ImageFileReader(), path.suffix.lower() in {".nrrd", ".nhdr"}
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    with translate_read_errors(path), archives.ensure_local_file(path, list_data_files(path)) as local_path:
        reader.SetFileName(str(local_path))
        try:
            reader.ReadImageInformation()
            size = reader.GetSize()
            check_size((*size, reader.GetNumberOfComponents()), path)
            if any(length != 1 for length in size[3:]):
                raise UserError(f"{path} has shape {size}. Expected a 3D volume.")
            image = reader.Execute()
        except RuntimeError as error:  # drop the C++ source location that starts ITK's message
            raise ValueError(str(error).strip().splitlines()[-1].split("): ")[-1]) from error
    ndim, affine = min(len(size), 3), np.eye(4)
    affine[:ndim, :ndim] = (np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing())[:ndim, :ndim]
    affine[:ndim, 3] = image.GetOrigin()[:ndim]
    check_affine(affine, path)
    oriented = not is_nrrd or image.HasMetaDataKey("NRRD_space")
    return image, Grid.from_affine(LPS_TO_RAS @ affine, (*size, 1, 1)[:3], oriented=oriented)


def _copy_slabs(image: "Image", grid: Grid) -> Iterator[np.ndarray]:
    """Yields slabs with a last axis of components. They are copies, since a view does not keep `image` alive."""
    import SimpleITK

    for slab in split_into_slabs(SimpleITK.GetArrayViewFromImage(image).reshape(*grid.shape[::-1], -1)):
        yield slab.real.copy()


def _parse_segments(image: "Image") -> list[tuple[int, int, str]]:
    """Returns each segment's (layer, value, name). Slicer before 4.11 stores neither: each has its own layer."""
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    segments: list[tuple[int, int, str]] = []
    while (prefix := f"Segment{len(segments)}_") + "Name" in fields:
        layer, value = fields.get(f"{prefix}Layer", len(segments)), fields.get(f"{prefix}LabelValue", 1)
        # The terminology's parts are its context, category, type and modifier, the last three as scheme^value^meaning.
        codes = fields.get(f"{prefix}Tags", "").partition("TerminologyEntry:")[2].split("~")[2:4]
        name = resolve_coded_name(fields[f"{prefix}Name"], " ".join(code.split("^")[-1] for code in codes).strip())
        segments.append((int(layer), int(value), name))
    return segments
