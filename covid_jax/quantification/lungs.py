"""Rule-based lung anatomy: removal of false positives, left and right labels, and the scan's coverage of the lungs."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from covid_jax.ct.body import TISSUE_HU, compute_background_mask, find_body_roi, make_rotation_matrix
from covid_jax.ct.intensity import window
from covid_jax.ct.preprocess import SliceTransform
from covid_jax.ct.quality_control import MIN_LUNG_FRACTION, AppearanceFeatures
from covid_jax.ct.scan import LEFT, RIGHT, ImageStack, Scan, Slices, Volume
from covid_jax.quantification.morphology import dilate_mask, label_components
from covid_jax.utils.concurrency import prefetch_map

COARSE_SIZE = 128  # pixels per side of the grid on which a volume's lungs are filtered
MAX_AERATED_HU = -250
SUPPORT_RANGE_MM = np.array([5, 20])  # airless lung needs lung this far above it; the network may miss a few slices
# The lungs are imaged in part beyond any of these limits.
MAX_END_AREA_FRACTION = 0.25  # the lung area in the first or last slice, over the largest
MAX_CUT_FRACTION = 0.05  # of the band around the lungs, the fraction that is outside the field of view
MIN_LUNG_SLICE_COUNT = 6

NO_LUNG_WARNING = "No lung was found in this scan, so it has no percentage."
NO_SPACING_WARNING = "2D images have no spacing or orientation. The patient's right is assumed at the image's left."
PARTIAL_LUNGS_WARNING = "{} The measurements are of the imaged lung only, so there is no CT score or severity grade."


@dataclass(frozen=True)
class LungCoverage:
    """Where the lungs lie in a scan, and whether it contains all of them."""

    areas: np.ndarray  # lung pixels per slice
    missing_sides: list[str]
    bounding_box: tuple[slice, slice] | None  # rows and columns, with a margin of one pixel; None for an image stack
    truncation: str  # a sentence on why the lungs are imaged in part, or ""

    @classmethod
    def from_mask(cls, scan: Scan, lung: Slices) -> "LungCoverage":
        """`lung` is labelled with LEFT and RIGHT."""
        areas = np.array([np.count_nonzero(mask) for mask in lung])
        sides = {"left": LEFT, "right": RIGHT}
        missing_sides = [name for name, side in sides.items() if not any((mask == side).any() for mask in lung)]
        truncation = _describe_truncation(scan, lung, areas)
        if not isinstance(scan, Volume):
            return cls(areas, missing_sides, None, truncation)
        left, top, width, height = cv2.boundingRect(np.max(lung, axis=0))
        bounding_box = np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
        return cls(areas, missing_sides, bounding_box, truncation)

    def crop(self, slices: Slices) -> Slices:
        """Returns a view of `slices` inside the bounding box."""
        return np.asarray(slices)[:, *self.bounding_box] if self.bounding_box else slices

    @property
    def is_whole(self) -> bool:
        """True for a volume that contains both lungs from apex to base."""
        return bool(self.bounding_box) and not self.missing_sides and not self.truncation

    @property
    def warnings(self) -> list[str]:
        if not self.areas.any():
            return [NO_LUNG_WARNING]
        warnings = [f"No {side} lung was found." for side in self.missing_sides]
        if not self.bounding_box:
            warnings.append(NO_SPACING_WARNING)
        if self.truncation:
            warnings.append(PARTIAL_LUNGS_WARNING.format(self.truncation))
        return warnings


def _describe_truncation(scan: Scan, lung: Slices, areas: np.ndarray) -> str:
    """Returns the reason why `scan` shows only part of the lungs, or "". `areas` are the lung pixels per slice."""
    if max(areas[0], areas[-1]) > MAX_END_AREA_FRACTION * areas.max():
        return "The lungs extend past the first or last slice."
    if len(lung_indices := np.flatnonzero(areas)) < MIN_LUNG_SLICE_COUNT:
        return "Only a few slices show the lungs."
    sample_indices = lung_indices[:: len(lung_indices) // MIN_LUNG_SLICE_COUNT]
    cut_count, band_count = np.sum([_count_cut_pixels(scan.hu[index], lung[index] > 0) for index in sample_indices], 0)
    return "The field of view cuts the lungs." if cut_count > MAX_CUT_FRACTION * band_count else ""


def _count_cut_pixels(hu: np.ndarray, lung: np.ndarray) -> tuple[int, int]:
    """Returns how many pixels of a band around the 2D `lung` are outside the field of view, and the band's size.

    Outside are the positions beyond the image, and the padding: pixels at the minimum that touch the border.
    """
    radius = max(max(hu.shape) // 100, 1)
    labels = label_components(np.pad(hu == hu.min(), radius, constant_values=True))
    outside, lung = labels == labels[0, 0], np.pad(lung, radius)
    band = dilate_mask(lung, radius) & (outside | ~lung)
    return int(np.count_nonzero(band & outside)), int(np.count_nonzero(band))


def remove_false_lungs(lung: Slices, scan: Scan, transforms: Sequence[SliceTransform]) -> None:
    """Clears false positives from the binary `lung` mask in place: air around the body, bowel gas, the trachea, noise.

    `transforms` hold each slice's body contour.
    """
    for mask, transform in zip(lung, transforms, strict=True):
        _remove_outside_body(mask.view(bool), transform)
    if isinstance(scan, ImageStack):  # its images may be unrelated, so each is judged alone
        for mask, hu in zip(lung, scan.hu, strict=True):
            fraction = mask.mean()
            min_wall = 0.8 if fraction < MIN_LUNG_FRACTION else 0.5  # air between raised arms has little tissue around
            if fraction < 0.001 or (
                fraction < 0.15 and AppearanceFeatures.from_slice(window(hu), mask).wall < min_wall
            ):
                mask[:] = False
    elif max(map(np.count_nonzero, lung)) < 0.003 * lung[0].size:  # about 4 cm² in the widest slice
        np.asarray(lung)[:] = False
    else:
        _remove_detached_components(lung, scan)


def _remove_outside_body(lung: np.ndarray, transform: SliceTransform) -> None:
    """Decides per component, since a field of view that cuts the chest wall can leave a true lung's rim outside."""
    if transform.body_contour is None or not lung.any():
        return
    if (outside := lung & compute_background_mask(transform.body_contour, transform.shape)).any():
        labels = label_components(lung)
        sizes = np.bincount(labels[lung])
        lung &= (np.bincount(labels[outside], minlength=len(sizes)) < sizes / 2)[labels]


def _remove_detached_components(lung: Slices, scan: Volume) -> None:
    """Clears abdominal tissue, and each 3D component that has under 5% of the largest one's volume or is not beside it.

    The second rule removes the air between raised arms, and bowel gas below the diaphragm.
    """
    from scipy import ndimage

    # Any lung inside a coarse pixel marks it, so that the thin rim behind the diaphragm stays connected.
    coarse_lung = np.stack([_downsample_slice(mask * np.uint8(255)) > 0 for mask in lung])
    supported = _exclude_abdominal_tissue(coarse_lung, scan)
    labels, component_count = ndimage.label(supported, np.ones((3, 3, 3)))
    sizes = np.bincount(labels[supported], minlength=component_count + 1)
    is_rejected = (sizes == 0) | (sizes < 0.05 * sizes.max())
    beside_largest = labels[(labels == sizes.argmax()).any(axis=(1, 2))]
    is_rejected |= np.bincount(beside_largest.ravel(), minlength=len(sizes)) == 0
    for mask, coarse_mask, slice_labels in zip(lung, coarse_lung, labels, strict=True):
        if (rejected := coarse_mask & is_rejected[slice_labels]).any():
            mask &= cv2.resize(rejected * np.uint8(255), mask.shape[::-1], interpolation=cv2.INTER_LINEAR) == 0


def _exclude_abdominal_tissue(coarse_lung: np.ndarray, scan: Volume) -> np.ndarray:
    """Below the widest slice, keeps airless lung only under other lung. The rest is fat or an abdominal organ."""
    aerated = coarse_lung.copy()
    for index in np.flatnonzero(coarse_lung.any(axis=(1, 2))):
        aerated[index] &= _downsample_slice(scan.hu[index]) < MAX_AERATED_HU
    positions_mm = scan.grid.axial_offsets * scan.grid.spacing[0]
    pixel_size_mm = max(scan.grid.spacing[1:] * scan.hu.shape[1:]) / COARSE_SIZE
    widest_index = np.argmax(coarse_lung.sum(axis=(1, 2)) + 2 * aerated.sum(axis=(1, 2)))
    supported = coarse_lung.copy()
    for index in np.flatnonzero(positions_mm - SUPPORT_RANGE_MM[0] >= positions_mm[widest_index]):
        start, stop = np.searchsorted(positions_mm, positions_mm[index] - SUPPORT_RANGE_MM[::-1], "right")
        lung_above = supported[min(start, stop - 1) : stop].max(axis=0)
        # The lung may widen by one millimetre for each millimetre of descent.
        radius = min(round((positions_mm[index] - positions_mm[stop - 1]) / pixel_size_mm), COARSE_SIZE)
        supported[index] &= dilate_mask(lung_above, radius) | dilate_mask(aerated[index], 2)
    return supported


def _downsample_slice(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (COARSE_SIZE, COARSE_SIZE), interpolation=cv2.INTER_AREA)


def label_sides(lung: Slices, scan: Scan) -> Slices:
    """Relabels the foreground of the uint8 `lung` mask as LEFT and RIGHT in place, and returns the mask."""
    rotated_columns = None
    if isinstance(scan, Volume) and (angle := find_body_roi(scan.hu).angle):
        rows, columns = np.indices(lung[0].shape, sparse=True)
        column_weight, row_weight, _ = make_rotation_matrix(angle, lung[0].shape)[0]
        positions = column_weight * columns + row_weight * rows
        rotated_columns = np.rint(positions - positions.min()).astype(np.intp)

    def label_slice(index: int) -> None:
        if (mask := lung[index] > 0).any():
            columns = (
                np.broadcast_to(np.arange(mask.shape[1]), mask.shape) if rotated_columns is None else rotated_columns
            )
            lung[index][mask] = np.where(_is_left_lung(mask, scan.hu[index], columns), LEFT, RIGHT)

    list(prefetch_map(label_slice, range(len(lung))))
    return lung


def _is_left_lung(lung: np.ndarray, hu: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns a boolean for each foreground pixel of the 2D `lung` mask, in row-major order.

    `columns` is each pixel's column after undoing the patient's roll. A component that spans the body's midline is
    split where it is thinnest, and any other goes to the side of its centroid.
    """
    body_profile = np.bincount(columns[::4][(hu[::4] > TISSUE_HU) | lung[::4]], minlength=1)
    trunk_columns = np.flatnonzero(body_profile >= 0.35 * body_profile.max())  # the arms and the table are thinner
    midline, search_radius, lung_columns = int(trunk_columns.mean()), max(len(trunk_columns) // 8, 1), columns[lung]
    is_left = lung_columns > midline
    if not np.any(lung_columns == midline):  # true of most slices, which then need no component labelling
        return is_left
    labels = label_components(lung)[lung]
    candidates = np.arange(max(midline - search_radius, 0), midline + search_radius + 1)
    for label in np.unique(labels[lung_columns == midline]):
        component_columns = lung_columns[labels == label]
        if component_columns.min() < candidates[0] and component_columns.max() > candidates[-1]:
            costs = np.bincount(component_columns)[candidates] + 0.01 * abs(candidates - midline)
            is_left[labels == label] = component_columns > candidates[np.argmin(costs)]
        else:
            is_left[labels == label] = component_columns.mean() > midline
    return is_left
