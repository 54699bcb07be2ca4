"""Reads NIfTI and Analyze volumes, and writes NIfTI masks on a scan's grid."""

import io
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast
from xml.etree import ElementTree

import nibabel
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy

from covid_jax.ct.geometry import Grid
from covid_jax.ct.io import archives
from covid_jax.ct.io.raw import SLAB_DEPTH, RawImage, RawMask, check_affine, downcast_labels
from covid_jax.ct.scan import check_size
from covid_jax.errors import UserError, translate_read_errors
from covid_jax.utils import filesystem

MAX_GZIP_RATIO = 1032  # the most that Deflate can compress
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_image(path: Path) -> RawImage:
    with translate_read_errors(path), ExitStack() as cleanup:
        image = nibabel.load(cleanup.enter_context(archives.ensure_local_file(path, list_data_files(path))))
        if not isinstance(image, nibabel.AnalyzeImage):  # the base class of NIfTI images too
            raise ValueError(f"it is a {type(image).__name__}, not a volume")
        grid = _make_grid(image, path)
        proxy = cast(ArrayProxy, image.dataobj)
        _check_file_size(proxy)
        return RawImage(path, _read_slabs(path, proxy, grid, cleanup.pop_all()), grid)


def read_mask(path: Path) -> RawMask:
    image = read_image(path)
    labels = np.concatenate([downcast_labels(slab) for slab in image.slabs])
    with translate_read_errors(path, KeyError):
        return RawMask([labels], image.grid, _parse_label_table(image.grid.header if image.grid else None))


def list_data_files(path: Path) -> list[Path]:
    """Returns the existing .img and .mat files of the Analyze header `path`, or [] for a single-file NIfTI."""
    suffixes = (".img", ".IMG", ".mat") if path.suffix.lower() == ".hdr" else ()
    return list(filter(archives.is_file, map(path.with_suffix, suffixes)))


def write_volume(path: filesystem.PathLike, slices: np.ndarray, grid: Grid, slope: float = 1.0) -> None:
    """Atomically writes the axial `slices` as gzipped NIfTI in the axis order of `grid`, with scl_slope = `slope`.

    Only GEOMETRY_FIELDS are copied from the scan's header: the rest has the CT's scaling and may identify the patient.
    """
    volume, grid = grid.from_axial(slices), replace(grid, affine=grid.file_affine)
    if grid.offsets is not None:  # NIfTI requires uniform spacing
        grid, slice_indices = grid.make_uniform()
        volume = volume.T[slice_indices].T
    if grid.header is None:
        image = nibabel.Nifti1Image(volume, grid.affine)
        image.header.set_xyzt_units("mm")
        image.set_sform(grid.affine, "scanner")
        # ITK rejects the sheared sform of a tilted series and falls back on the qform, so that one has no shear.
        image.header.set_qform(remove_shear(grid.affine), "scanner")
    else:
        image = nibabel.Nifti1Image(volume.reshape(grid.header.get_data_shape()), None)
        for name in GEOMETRY_FIELDS:
            image.header[name] = grid.header[name]
    image.header.set_slope_inter(slope, 0)
    buffer = io.BytesIO()
    with igzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as stream:
        image.to_stream(stream)  # slice by slice, without a second copy of the volume
    filesystem.write_atomic(path, buffer.getvalue())


def remove_shear(affine: np.ndarray) -> np.ndarray:
    """Returns the 4 x 4 `affine` with its third axis projected on the normal of the first two."""
    rotation, triangle = np.linalg.qr(affine[:3, :3])
    return nibabel.affines.from_matvec(rotation * np.diag(triangle), affine[:3, 3])


def _make_grid(image: nibabel.AnalyzeImage, path: Path) -> Grid:
    check_size(image.shape, path)
    if any(length != 1 for length in image.shape[3:]) or image.get_data_dtype().kind not in "iuf":
        raise UserError(f"{path} has shape {image.shape} and dtype {image.get_data_dtype()}. Expected 3D grayscale.")
    affine, shape, header = np.array(image.affine), (*image.shape, 1, 1)[:3], image.header
    check_affine(affine, path)
    if not isinstance(header, nibabel.Nifti1Header):  # programs disagree on Analyze's orientation field
        return Grid.from_affine(affine, shape, oriented=False)
    affine[:3] *= MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    return Grid.from_affine(affine, shape, header, oriented=bool(header["qform_code"] or header["sform_code"]))


def _check_file_size(proxy: ArrayProxy) -> None:
    """Raises ValueError if the file is too short for its header's shape, before memory is allocated for that shape."""
    data_path, byte_count = Path(proxy.file_like), math.prod(proxy.shape) * proxy.dtype.itemsize
    if data_path.stat().st_size * (MAX_GZIP_RATIO if data_path.suffix.lower() == ".gz" else 1) < byte_count:
        raise ValueError(f"it is truncated: its header declares {byte_count:,} bytes of voxels")


def _parse_label_table(header: nibabel.Nifti1Header | None) -> dict[int, str]:
    """Returns the names by value from a Caret header extension, in which TotalSegmentator stores its classes."""
    contents = [extension.content for extension in header.extensions] if header else []
    tables = (ElementTree.fromstring(content.rstrip(b"\0")) for content in contents if b"<LabelTable" in content)
    return {int(label.attrib["Key"]): label.text or "" for table in tables for label in table.iter("Label")}


def _read_slabs(path: Path, proxy: ArrayProxy, grid: Grid, cleanup: ExitStack) -> Iterator[np.ndarray]:
    # `proxy.reshape` would reopen the file, and so decompress it from the start, for every slab.
    layout = grid.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter
    with translate_read_errors(path), cleanup:
        voxels = ArrayProxy(proxy.file_like, layout, keep_file_open=True)
        for start in range(0, grid.shape[2], SLAB_DEPTH):
            yield voxels[..., start : start + SLAB_DEPTH].T
