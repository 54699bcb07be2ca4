"""Estimates the five lobes from the shape of the lungs. `fissures` then refines the boundaries where it can.

Within one lung, a lobe's logit is a cubic polynomial in standardised coordinates, whose coefficients are linear in the
lung's shape features. recipes/lobes.py fits the weights.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from safetensors.numpy import load_file

from covid_jax.ct.label_names import LOBE_LABELS, SIDE_BY_STRUCTURE
from covid_jax.ct.scan import LEFT, RIGHT, Volume
from covid_jax.quantification.fissures import FISSURES, fit_fissures

WEIGHTS_PATH = Path(__file__).parents[1] / "bundled" / "lobes.safetensors"
LOBES_BY_SIDE = {LEFT: (1, 2), RIGHT: (3, 4, 5)}
SIDE_BY_LOBE = np.array([0, *(SIDE_BY_STRUCTURE[name] for name in LOBE_LABELS)], np.uint8)  # indexed by label
SAMPLE_SPACING_MM, MIN_SAMPLE_COUNT = 4.0, 100
KERNEL_CENTRES, KERNEL_WIDTH = np.linspace(-2, 2, 10), 0.2  # in standard deviations of the lung
EXPONENTS = np.array(sorted((powers for powers in itertools.product(range(4), repeat=3) if sum(powers) <= 3), key=sum))
LOGIT_GRID_SIZE = 24


class Lobes(NamedTuple):
    labels: np.ndarray  # uint8, as in LOBE_LABELS
    source: str  # "fissures" if all three were found, "estimated" if none was, and otherwise "mixed"


def segment_lobes(scan: Volume, lung: np.ndarray) -> Lobes | None:
    """Returns the lobes of the whole `lung`, labelled with LEFT and RIGHT, or None if either side is too small."""
    positions_mm, pixel_spacing_mm = -scan.grid.positions, scan.grid.spacing[1:]
    if (labels := estimate_lobes(lung, positions_mm, pixel_spacing_mm)) is None:
        return None
    found = fit_fissures(scan.hu, lung, labels, positions_mm, pixel_spacing_mm)
    return Lobes(labels, {0: "estimated", len(FISSURES): "fissures"}.get(len(found), "mixed"))


@dataclass(frozen=True)
class LungCoordinates:
    """Maps (n, 3) points in millimetres to one lung's coordinates: centred, unrolled, and in standard deviations."""

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray, weights: np.ndarray, roll: float) -> "LungCoordinates":
        """`points` are (n, 3) millimetres in axial order, `weights` their volume fractions, and `roll` is radians."""
        cos, sin = np.cos(roll), np.sin(roll)
        rotation, centre = np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]), weights @ points
        return cls(centre, rotation / np.sqrt(weights @ ((points - centre) @ rotation) ** 2 + 1))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return ((points - self.centre) @ self.matrix).astype(np.float32)


def compute_roll_angle(left_centre: np.ndarray, right_centre: np.ndarray) -> float:
    """Returns the in-plane angle of the line between the lungs' centroids, in radians."""
    return float(np.arctan2(*(left_centre - right_centre)[1:]))


def compute_shape_features(coordinates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns (1001,) features: the Gaussian kernel density of `coordinates` on a 10 x 10 x 10 grid, and a constant."""
    z, y, x = np.exp(-0.5 * ((coordinates.T[:, None] - KERNEL_CENTRES[:, None].astype(np.float32)) / KERNEL_WIDTH) ** 2)
    density = (z[:, None] * y).reshape(-1, len(weights)) @ (x * weights.astype(np.float32)).T
    return np.concatenate([density.ravel(), [1.0]])


def compute_monomials(coordinates: np.ndarray) -> np.ndarray:
    """Returns the (n, 20) monomials of (n, 3) `coordinates` up to degree 3, in order of ascending degree."""
    squares = coordinates * coordinates
    z, y, x = np.stack([np.ones_like(coordinates), coordinates, squares, squares * coordinates]).T
    return z[:, EXPONENTS[:, 0]] * y[:, EXPONENTS[:, 1]] * x[:, EXPONENTS[:, 2]]


def estimate_lobes(
    lung: np.ndarray,
    positions_mm: np.ndarray,
    pixel_spacing_mm: np.ndarray,
    weights: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray | None:
    """Labels every voxel of two whole lungs as in `LOBE_LABELS`. Returns None if either lung is too small.

    Args:
        lung: uint8 (slices, rows, columns), labelled with LEFT and RIGHT.
        positions_mm: Each slice's position, increasing towards the feet.
        pixel_spacing_mm: The spacing of rows and columns.
        weights: A (1001, 20, lobes) array for each side. Defaults to the bundled weights.
    """
    samples = {side: _sample_lung(lung, side, positions_mm, pixel_spacing_mm) for side in LOBES_BY_SIDE}
    if min(len(points) for points, _ in samples.values()) < MIN_SAMPLE_COUNT:
        return None
    roll = compute_roll_angle(*(fractions @ points for points, fractions in samples.values()))
    lobes = np.zeros(lung.shape, np.uint8)
    for side, (points, fractions) in samples.items():
        to_coordinates = LungCoordinates.from_points(points, fractions, roll)
        features = compute_shape_features(to_coordinates(points), fractions)
        coefficients = np.tensordot(features, (weights or _load_bundled_weights())[str(side)], 1).astype(np.float32)
        compute_logits = functools.partial(_compute_logits, to_coordinates, coefficients)
        for output, mask, position_mm in zip(lobes, lung, positions_mm, strict=True):
            _label_slice(output, mask == side, LOBES_BY_SIDE[side], compute_logits, position_mm, pixel_spacing_mm)
    return lobes


def _sample_lung(
    lung: np.ndarray, side: int, positions_mm: np.ndarray, pixel_spacing_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (n, 3) points of one lung about SAMPLE_SPACING_MM apart, and the volume fraction of each."""
    spacing = np.array([np.gradient(positions_mm).max(), *pixel_spacing_mm])
    strides = np.maximum(SAMPLE_SPACING_MM / spacing, 1).round().astype(int)
    indices = np.argwhere(lung[:: strides[0], :: strides[1], :: strides[2]] == side) * strides
    thicknesses = np.gradient(positions_mm)[indices[:, 0]]
    points = np.column_stack([positions_mm[indices[:, 0]], indices[:, 1:] * pixel_spacing_mm])
    return points, thicknesses / thicknesses.sum()


def _compute_logits(to_coordinates: LungCoordinates, coefficients: np.ndarray, points: np.ndarray) -> np.ndarray:
    return compute_monomials(to_coordinates(points)) @ coefficients


def _label_slice(
    output: np.ndarray,
    lung: np.ndarray,
    labels: tuple[int, ...],
    compute_logits: Callable[[np.ndarray], np.ndarray],
    position_mm: float,
    pixel_spacing_mm: np.ndarray,
) -> None:
    """The logits are smooth, so they are computed on a coarse grid over the lung's bounding box and interpolated."""
    left, top, width, height = cv2.boundingRect(lung.view(np.uint8))
    if not width:
        return
    cell_centres = (np.arange(LOGIT_GRID_SIZE) + 0.5) / LOGIT_GRID_SIZE
    rows_mm = (top - 0.5 + height * cell_centres) * pixel_spacing_mm[0]
    columns_mm = (left - 0.5 + width * cell_centres) * pixel_spacing_mm[1]
    points = np.stack(np.broadcast_arrays(position_mm, rows_mm[:, None], columns_mm), axis=-1).reshape(-1, 3)
    box = np.s_[top : top + height, left : left + width]
    coarse_logits, max_logits = compute_logits(points), np.full((height, width), -np.inf, np.float32)
    for index in set(coarse_logits.argmax(axis=1).tolist()):
        logits = cv2.resize(coarse_logits[:, index].reshape(LOGIT_GRID_SIZE, -1), (width, height))
        np.copyto(output[box], np.uint8(labels[index]), where=lung[box] & (logits > max_logits))
        np.maximum(max_logits, logits, out=max_logits)


@functools.cache
def _load_bundled_weights() -> dict[str, np.ndarray]:
    return load_file(WEIGHTS_PATH)
