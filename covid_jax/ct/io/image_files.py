"""Reads 2D slices and masks from PNG, JPEG, TIFF and BMP files, and encodes masks as PNG."""

import io
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from covid_jax.ct import intensity
from covid_jax.ct.geometry import AXIAL_AXIS_CODES, Grid, HeaderOverrides, reorient_slice
from covid_jax.ct.io import archives
from covid_jax.ct.io.raw import RawImage, RawMask, downcast_labels
from covid_jax.ct.scan import MAX_VOXELS, ImageStack, Scan, check_size
from covid_jax.errors import UserError, translate_read_errors

PNG_BIT_DEPTH_OFFSET = 24  # of the IHDR byte that holds the bits per channel


def read_image(path: Path) -> RawImage:
    values = _decode_pixels(path, is_mask=False)
    if values.dtype.kind in "iu" and values.itemsize > 1 and values.min() >= 0 and not (values % 257).any():
        values = (values // 257).astype(np.uint8)  # 8-bit grayscale that was saved with 16 bits
    return RawImage(path, [values[None]])


def read_mask(path: Path) -> RawMask:
    values = downcast_labels(_decode_pixels(path, is_mask=True))
    return RawMask([values[None]], lossy=path.suffix.lower() in {".jpg", ".jpeg"})


def read_scan(paths: Sequence[Path], overrides: HeaderOverrides) -> Scan:
    """Reads one slice from each of `paths`. Returns a Volume if `overrides` has a spacing, else an ImageStack."""
    images, pixel_count, directory = [], 0, paths[0].parent
    for path in paths:
        ((image,),) = read_image(path).slabs
        if (pixel_count := pixel_count + image.size) > MAX_VOXELS:
            raise UserError(f"{directory} contains over {MAX_VOXELS:,} pixels. Put each scan in its own directory.")
        images.append(image)
    if overrides.spacing:
        if len({image.shape for image in images}) > 1:
            raise UserError(f"The images in {directory} differ in shape, so one spacing cannot apply to all of them.")
        grid = Grid(np.diag([-1.0, -1.0, -1.0, 1.0]), (*images[0].shape[::-1], len(images)))
        return RawImage(directory, (image[None] for image in images), grid).to_volume(overrides, has_header=False)
    column_code, row_code, slice_code = list(overrides.orientation or AXIAL_AXIS_CODES[::-1])
    if slice_code not in "SI":
        raise UserError(f"orientation is '{overrides.orientation}', so the images are not axial. Pass spacing too.")
    axis_codes, calibrated, to_hu = f"I{row_code}{column_code}", True, overrides.to_hu
    for index, (path, image) in enumerate(zip(paths, images, strict=True)):
        is_hu = bool(to_hu) or (image.dtype != np.uint8 and intensity.is_hu(intensity.subsample_values(image), path))
        hu = intensity.quantize_hu(image, to_hu) if is_hu else intensity.convert_grayscale_to_hu(image)
        images[index] = hu if axis_codes == AXIAL_AXIS_CODES else reorient_slice(hu, axis_codes, AXIAL_AXIS_CODES)
        calibrated &= is_hu
    return ImageStack(images, paths, calibrated=calibrated, axis_codes=axis_codes)


def encode_png(image: np.ndarray) -> bytes:
    return cv2.imencode(".png", image)[1].tobytes()


def _decode_pixels(path: Path, *, is_mask: bool) -> np.ndarray:
    """Returns grayscale pixels after EXIF rotation. A colour mask is returned as RGBA or as palette indices."""
    with translate_read_errors(path):
        with archives.open_file(path) as file:
            content = file.read()
        try:
            image = Image.open(io.BytesIO(content))
        except Image.UnidentifiedImageError:
            raise ValueError("it is not an image file") from None
        check_size(image.size, path)
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise UserError(f"{path} has several pages. Save one file per slice, or the volume as NIfTI.")
        if len(image.getbands()) > 1 and _get_bit_depth(image, content) > 8:  # Pillow would keep only the high byte
            flags = cv2.IMREAD_UNCHANGED if is_mask else cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH
            if (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None:
                raise ValueError("its pixels cannot be decoded")
            return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA) if pixels.ndim == 3 else pixels
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F", "L;")) or upright.mode == "L" or (is_mask and _is_label_palette(upright)):
            return np.asarray(upright)
        rgba = upright.convert("RGBA")
        return np.asarray(rgba if is_mask else rgba.convert("L"))


def _get_bit_depth(image: Image.Image, content: bytes) -> int:
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)))
    return content[PNG_BIT_DEPTH_OFFSET] if image.format == "PNG" else 8


def _is_label_palette(image: Image.Image) -> bool:
    """Annotation tools put black at index 0. A palette of many grays is a quantized soft mask instead."""
    if image.mode != "P" or any((image.getpalette() or [])[:3]):
        return False
    rgb = np.asarray(image.convert("RGB"))
    return len(image.getcolors() or []) <= 8 or not rgb.any() or bool(np.ptp(rgb, axis=-1).any())
