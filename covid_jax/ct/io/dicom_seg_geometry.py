"""Chooses the frames of a DICOM SEG. dcmqi and highdicom build a volume only from uniform, orthogonal frames."""

from typing import NamedTuple

import numpy as np

from covid_jax.ct.geometry import find_nearest_indices

MAX_ROUNDING_ERROR, MAX_JITTER = 0.01, 0.2  # of a slice's position, as fractions of the slice spacing
MAX_VOLUME_ERROR = 0.002  # relative, for each segment
MAX_OVERSAMPLED_FRAME_COUNT = 400


class FrameLayout(NamedTuple):
    positions: np.ndarray  # (frames, 3): LPS mm of each frame's first pixel
    spacing_mm: float  # between frames
    slice_indices: np.ndarray  # (frames,): the slice that each frame shows
    corners: np.ndarray  # (frames, 2): the row and column of that slice's first pixel in the frame


def plan_frames(
    positions: np.ndarray, pixel_axes: np.ndarray, pixel_counts: np.ndarray, thickness: float
) -> FrameLayout:
    """Returns frames that keep the position and volume of each segment. For a regular series they are its slices.

    Args:
        positions: (slices, 3) LPS mm of each slice's first pixel, sorted along the slices' normal.
        pixel_axes: (2, 3) LPS mm from one row to the next, and from one column to the next.
        pixel_counts: (segments, slices).
        thickness: The spacing in mm to declare for a single slice.
    """
    slice_count = len(positions)
    slice_indices, corners = np.arange(slice_count), np.zeros((slice_count, 2), int)
    if slice_count == 1:
        return FrameLayout(positions, thickness, slice_indices, corners)
    normal = np.cross(*pixel_axes[::-1])
    normal /= np.linalg.norm(normal)
    z = (positions - positions[0]) @ normal
    frame_z, spacing_mm = np.linspace(0, z[-1], slice_count), z[-1] / (slice_count - 1)
    if np.abs(positions - positions[0] - np.outer(frame_z, normal)).max() <= MAX_ROUNDING_ERROR * spacing_mm:
        return FrameLayout(positions, spacing_mm, slice_indices, corners)
    if np.abs(z - frame_z).max() >= MAX_JITTER * spacing_mm:
        frame_z, spacing_mm = _sample_uniformly(z, pixel_counts)
    # Gantry tilt shifts each slice in its plane. Whole-pixel shifts keep the volume.
    shift_per_mm = (positions[-1] - positions[0]) @ np.linalg.pinv(pixel_axes) / z[-1]
    shifts = round_pixel_shifts(np.outer(frame_z, shift_per_mm))
    origin = positions[0] + shifts.min(axis=0) @ pixel_axes
    frame_positions = origin + np.outer(frame_z, normal)
    return FrameLayout(frame_positions, spacing_mm, find_nearest_indices(z, frame_z), shifts - shifts.min(axis=0))


def round_pixel_shifts(shifts: np.ndarray) -> np.ndarray:
    """Rounds to integers. The threshold is just below one half, so that noise cannot make reader and writer differ."""
    return np.floor(shifts + 0.507).astype(int)


def _sample_uniformly(z: np.ndarray, pixel_counts: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the fewest uniform positions over the ascending `z` (mm) that keep the volumes, and their spacing."""
    thicknesses = np.gradient(z)
    start, extent, volumes = z[0] - thicknesses[0] / 2, thicknesses.sum(), pixel_counts @ thicknesses

    def compute_positions(frame_count: int) -> np.ndarray:
        return start + (np.arange(frame_count) + 0.5) * extent / frame_count

    def compute_error(frame_count: int) -> float:
        sampled_counts = pixel_counts[:, find_nearest_indices(z, compute_positions(frame_count))].sum(axis=1)
        errors = np.abs(sampled_counts * extent / frame_count - volumes) / np.maximum(volumes, 1e-9)
        return max(errors.max(), MAX_VOLUME_ERROR)

    min_count = int(np.ceil(extent / np.diff(z).min()))
    frame_count = min(range(min_count, max(min_count + 20, MAX_OVERSAMPLED_FRAME_COUNT)), key=compute_error)
    return compute_positions(frame_count), extent / frame_count
