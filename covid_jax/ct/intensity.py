"""Intensity conversion between stored values, Hounsfield units (HU) and 8-bit grayscale in the lung window."""

import numpy as np

from covid_jax.errors import UserError

LUNG_WINDOW_HU = (-1250, 250)  # the range that 8-bit public data sets map to 0 and 255
MIN_HU = -1024  # lower values are padding outside the field of view, and are read as air
Rescale = tuple[float, float] | None  # (slope, intercept) from stored values to HU


def window(hu: np.ndarray) -> np.ndarray:
    """Maps `hu` linearly from LUNG_WINDOW_HU to uint8 gray levels from 0 to 255, clipping values outside it."""
    low, high = LUNG_WINDOW_HU
    gray = np.clip(hu, low, high).astype(np.float32, copy=False)
    gray -= low
    gray *= np.float32(255 / (high - low))
    return np.rint(gray, out=gray).astype(np.uint8)


def convert_grayscale_to_hu(gray: np.ndarray) -> np.ndarray:
    """Returns the int16 HU that `window` maps back to `gray`."""
    levels = gray if gray.dtype == np.uint8 else np.rint(np.nan_to_num(gray).clip(0, 255)).astype(np.uint8)
    return np.rint(np.linspace(*LUNG_WINDOW_HU, 256)).astype(np.int16)[levels]


def quantize_hu(values: np.ndarray, to_hu: Rescale = None) -> np.ndarray:
    """Returns `values`, rescaled by `to_hu` if it is set, as int16 HU. Padding and NaN become MIN_HU."""
    if to_hu:
        values = values * np.float32(to_hu[0]) + np.float32(to_hu[1])
    if values.dtype == np.int16:
        return np.maximum(values, MIN_HU)
    exact = np.minimum(np.fmax(values.astype(np.float32, copy=False), MIN_HU), 2**15 - 1)
    rounded = np.rint(exact)
    hu = rounded.astype(np.int16)
    if not np.array_equal(rounded, exact):  # preserve each gray level, or `hash_slice` would miss a duplicate
        hu += window(exact).astype(np.int16) - window(hu)
    return hu


def subsample_values(values: np.ndarray, count: float = 1e5) -> np.ndarray:
    """Returns about `count` finite elements of `values`, taken at a regular stride, as 1D float32."""
    stride = max(1, round((values.size / count) ** (1 / max(1, sum(length > 8 for length in values.shape)))))
    sample = values[tuple(slice(None, None, stride if length > 8 else 1) for length in values.shape)]
    return sample[np.isfinite(sample)].astype(np.float32)


def is_hu(values: np.ndarray, source: object) -> bool:
    """Returns True if `values` are HU and False if they are gray levels. Otherwise raises, naming `source`."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    # Resampling a windowed volume overshoots 0..255 slightly.
    if low >= -40 and 64 <= high <= 300 and np.mean((values < -1) | (values > 256)) < 0.05:
        return False
    # In HU, air and fat are well below zero and few voxels exceed 700. With an offset of 1024, all tissue does.
    valid = values[values > LUNG_WINDOW_HU[0]]
    if valid.size and np.mean(valid < -60) > 0.01 and np.mean(valid > 700) < 0.08 and np.mean(values < -4100) < 0.6:
        return True
    raise UserError(
        f"{source} has values from {low:g} to {high:g}, which are neither Hounsfield units (HU) nor gray levels from 0 "
        "to 255. If it is CT, pass --to_hu=SLOPE,INTERCEPT (--config.data.to_hu in training): 1,-1024 for an offset "
        "of 1024, STDDEV,MEAN for z-scores, 1500,-1250 for a lung window scaled to 0..1."
    )
