"""Rejects inputs that are not axial chest CT in a lung window, or whose header contradicts their anatomy.

A network segments something in any image, so these checks prevent plausible but wrong measurements. The appearance
thresholds lie between the extremes of about 1,500 real slices and those of other windows, radiographs and photographs.
"""

from collections import Counter
from typing import NamedTuple, Self

import cv2
import numpy as np

from covid_jax.ct.body import CONTOUR_GRID_SIZE, TISSUE_GRAY_LEVEL, find_body_contour, find_body_roi
from covid_jax.ct.intensity import window
from covid_jax.ct.preprocess import AIR_GRAY_LEVEL, SliceTransform
from covid_jax.ct.scan import Grid, Scan, Slices, Volume
from covid_jax.ct.view_classifier import classify_view
from covid_jax.errors import UserError

APPEARANCE_SIZE, APPEARANCE_SLICE_COUNT = 160, 7  # the resolution of the appearance checks
GEOMETRY_SIZE, GEOMETRY_SLICE_COUNT = 128, 32  # the resolution of the geometry checks
MIN_LUNG_FRACTION = 0.04  # of a slice. The surroundings of a smaller lung are not informative.
MIN_WALL_FRACTION = 0.86  # real lungs exceed 0.9
MIN_BODY_WIDTH_MM, MAX_BODY_WIDTH_MM = 50, 900  # from a premature infant to a large adult with the arms down
MIN_LUNG_ASPECT, MAX_LUNG_ASPECT = 0.55, 4  # height over anteroposterior depth of complete lungs; adults have 1 to 2

SPACING_HINT = "--spacing takes the mm along the file's axes, such as 0.7,0.7,5"
WINDOW_HINT = (
    "Provide the scan in HU. If it was windowed from LOW to HIGH HU, with LOW at -1000 or below, pass "
    "--to_hu=SLOPE,LOW, where SLOPE is (HIGH - LOW) / 255."
)
DARK_TISSUE_ERROR = (
    "The image has no soft tissue at the gray level of a lung window. It is in another window (soft tissue, bone, "
    f"minimum to maximum), its lungs were cut out, or it is not CT. {WINDOW_HINT}"
)
BRIGHT_AIR_ERROR = f"Air is pale gray, as when a scan is scaled from its padding value, or clipped. {WINDOW_HINT}"
BLACK_LUNGS_ERROR = f"The lungs are uniformly black: the window starts above their density. {WINDOW_HINT}"
INVERTED_ERROR = "The image is inverted: air is bright. For an inverted lung window, pass --to_hu=-5.882,250."
MASKED_ERROR = "The lungs have no chest wall around them, as if they were cut out. Provide the unmasked slices."
NOT_CT_ERROR = "The image does not look like axial chest CT. It may be a radiograph, a photograph or another modality."
HEAD_ERROR = "The image looks like a head, not a chest: a small round cross-section with much bone and little air."


def check_plausibility(scan: Scan, lung: Slices) -> None:
    """Raises UserError with the cause and the remedy if `scan` is implausible. `lung` is its predicted lung mask."""
    lung_fractions = np.array([_compute_fraction(mask) for mask in lung])

    def diagnose_slice(index: int) -> str | None:
        gray = window(scan.hu[index])
        if gray.min() == gray.max():
            return None
        return diagnose_view(scan, gray) or diagnose_appearance(gray, lung[index], calibrated=scan.calibrated)

    largest = np.flatnonzero(lung_fractions >= lung_fractions.max() / 2)
    votes = Counter(map(diagnose_slice, largest[:: -(-len(largest) // APPEARANCE_SLICE_COUNT)]))
    if votes.pop(None, 0) < votes.total():
        raise UserError(votes.most_common(1)[0][0])
    if isinstance(scan, Volume):
        if lung_fractions.any() and (error := diagnose_geometry(scan, lung)):
            raise UserError(error)
    elif scan.files:  # image files may come from different scans, so each is checked
        for index in np.flatnonzero(lung_fractions > 2 * MIN_LUNG_FRACTION).tolist():
            if error := diagnose_slice(index):
                raise UserError(f"{error} The image is number {index + 1} in order of file name.")


def diagnose_view(scan: Scan, gray: np.ndarray) -> str | None:
    """Returns an error if `gray`, a windowed slice of `scan`, is coronal, sagittal or a projection."""
    if isinstance(scan, Volume) and (scan.grid.has_user_orientation or (scan.files and scan.grid.has_orientation)):
        return None  # the user or the scanner's DICOM header states the plane
    if (view := classify_view(gray)) == "axial":
        return None
    if view == "projection":
        return NOT_CT_ERROR  # other smooth images, such as photographs, are classified as projections too
    if isinstance(scan, Volume):
        return f"The slices look {view}, so the header has swapped two axes. {_request_orientation(scan.grid)}"
    return f"The image looks like a {view} plane, not axial chest CT. Provide axial images, or the volume."


class AppearanceFeatures(NamedTuple):
    """Statistics of one slice: two gray levels, then fractions from 0 to 1. The band is a ring around the lungs."""

    tissue_level: float  # of the bright pixels
    darkest_level: float
    lung: float  # lung pixels in the slice
    wall: float  # pixels as bright as tissue, in the band
    black_band: float  # pixels at the slice's minimum, in the band
    black_lung: float  # pixels at the slice's minimum, in the lungs
    mid_gray: float  # pixels that are neither air nor tissue, outside the lungs
    lung_border: float  # lung pixels on the image border
    bright_border: float
    bright_centre: float

    @classmethod
    def from_slice(cls, gray: np.ndarray, lung: np.ndarray) -> Self:
        """Computes the features of the windowed uint8 slice `gray` and its `lung` mask."""
        size = [max(round(length * APPEARANCE_SIZE / max(gray.shape)), 1) for length in gray.shape[::-1]]
        is_black = cv2.resize(gray, size, interpolation=cv2.INTER_NEAREST) <= int(gray.min()) + 1
        gray = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
        lung = cv2.resize((lung > 0) * np.uint8(255), size, interpolation=cv2.INTER_AREA) > 127
        threshold = min(cv2.threshold(gray, 0, 1, cv2.THRESH_OTSU)[0] + 1, gray.max())
        tissue_level = float(np.quantile(gray[gray >= threshold], 0.6))
        is_bright, outside_lung = gray > 0.78 * tissue_level, ~_dilate(lung, 3)
        band, centre = _dilate(lung, 13) & outside_lung, tuple(slice(2 * n // 5, 3 * n // 5 + 1) for n in gray.shape)
        return cls(
            tissue_level=tissue_level,
            darkest_level=float(np.quantile(gray, 0.001)),
            lung=_compute_fraction(lung),
            wall=_compute_fraction(is_bright[band]),
            black_band=_compute_fraction(is_black[band]),
            black_lung=_compute_fraction(is_black[lung]),
            mid_gray=_compute_fraction((~is_bright & (gray > 0.42 * tissue_level))[outside_lung]),
            lung_border=_compute_fraction(_get_border(lung)),
            bright_border=_compute_fraction(_get_border(is_bright)),
            bright_centre=_compute_fraction(is_bright[centre]),
        )


def diagnose_appearance(gray: np.ndarray, lung: np.ndarray, *, calibrated: bool) -> str | None:
    """Returns an error unless the slice `gray` has dark lungs in a bright chest wall. `calibrated` HU are surely CT."""
    stats = AppearanceFeatures.from_slice(gray, lung)
    has_lungs = stats.lung > MIN_LUNG_FRACTION
    if has_lungs and stats.black_band > 0.6 and stats.black_lung < 0.2:
        return MASKED_ERROR
    if stats.tissue_level < 155 and (stats.lung or not calibrated):
        return DARK_TISSUE_ERROR
    if stats.darkest_level > 0.65 * stats.tissue_level and stats.lung:
        return BRIGHT_AIR_ERROR
    if not calibrated:
        # A crop of one lung also has a bright border, but it has a wall, and its negative encloses no lungs.
        has_dark_centre = stats.bright_border > 0.7 and stats.bright_centre < 0.4
        if has_dark_centre and (stats.wall < MIN_WALL_FRACTION or _encloses_lungs(255 - gray)):
            return INVERTED_ERROR
        if has_lungs and (stats.black_lung > 0.8 or min(stats.black_lung, stats.black_band) > 0.25):
            return BLACK_LUNGS_ERROR
        if stats.mid_gray > 0.1:
            return BRIGHT_AIR_ERROR if stats.wall > MIN_WALL_FRACTION else NOT_CT_ERROR
        # A pneumothorax also interrupts the wall, but then the lung does not reach the image border.
        min_wall = MIN_WALL_FRACTION if stats.lung_border > 0.05 else 0.55
        if has_lungs and (stats.lung_border > 0.33 or stats.wall < min_wall):
            return NOT_CT_ERROR
    return HEAD_ERROR if stats.lung and stats.tissue_level < 245 and _is_head(gray, stats.lung) else None


def diagnose_geometry(scan: Volume, lung: Slices) -> str | None:
    """Returns an error if the spacing or orientation of `scan` contradicts its anatomy. `lung` must not be empty."""
    grid = scan.grid
    if not grid.has_spacing:
        return (
            "The file has an identity affine, so it specifies neither voxel spacing nor orientation. Convert it again, "
            f"or pass both: {SPACING_HINT}, and --orientation their directions, such as LPS."
        )
    box, angle = find_body_roi(scan.hu)
    transform = SliceTransform(scan.hu.shape[1:], box, GEOMETRY_SIZE, angle=angle)
    depth_mm, width_mm = grid.spacing[1:] * [interval.stop - interval.start for interval in box]
    if not MIN_BODY_WIDTH_MM < width_mm < MAX_BODY_WIDTH_MM:
        return f"The header makes the body {width_mm:.3g} mm wide, so its units are wrong. {SPACING_HINT}."

    areas = np.array([np.count_nonzero(mask) for mask in lung])
    lung_indices = np.flatnonzero(areas)
    sample_indices = lung_indices[:: -(-len(lung_indices) // GEOMETRY_SLICE_COUNT)]
    sample_lung = np.stack([transform.apply((lung[index] > 0) * np.uint8(255)) > 127 for index in sample_indices])
    if sample_lung.mean(axis=(1, 2)).max() < 0.08:  # the apices or bases alone do not show the lungs' shape
        return None
    is_complete = len(lung_indices) > 3 and max(areas[0], areas[-1]) < 0.1 * areas.max()
    height_mm, lung_depth_mm = grid.thicknesses[lung_indices].sum(), depth_mm * sample_lung.any(axis=(0, 2)).mean()
    if not MIN_LUNG_ASPECT * is_complete < height_mm / lung_depth_mm < MAX_LUNG_ASPECT and not grid.is_overridden:
        return (
            f"The header makes the lungs {height_mm:.3g} mm high and {lung_depth_mm:.3g} mm deep, so the distance "
            f"between its slices, {grid.spacing[0]:.3g} mm, is wrong. {SPACING_HINT}."
        )
    if grid.has_user_orientation:  # the user's way to bypass the remaining checks
        return None
    if depth_mm > 1.25 * width_mm and scan.hu[0][box].size < scan.hu[0].size:
        return f"The body is deeper than it is wide, so the header has swapped two axes. {_request_orientation(grid)}"
    gray = np.stack([transform.apply(window(scan.hu[index]), AIR_GRAY_LEVEL) for index in sample_indices])
    if _is_spine_anterior(gray, sample_lung):
        return f"The spine is anterior, so the header has swapped front and back. {_suggest_orientation(grid, 'AP')}"
    if is_complete and not scan.files and _are_apices_inferior(sample_lung):
        return f"The apices are inferior, so the header has swapped head and feet. {_suggest_orientation(grid, 'SI')}"
    return None


def _encloses_lungs(gray: np.ndarray) -> bool:
    contour = find_body_contour(gray)
    return contour is not None and _compute_fraction(_select_interior(gray, contour) < TISSUE_GRAY_LEVEL) > 0.2


def _is_head(gray: np.ndarray, lung_fraction: float) -> bool:
    if (contour := find_body_contour(gray)) is None:
        return False
    interior, (_, _, width, height) = _select_interior(gray, contour), cv2.boundingRect(contour)
    is_narrow = width * gray.shape[1] < 1.1 * height * gray.shape[0]
    has_little_air = lung_fraction * CONTOUR_GRID_SIZE**2 < 0.15 * interior.size
    return is_narrow and has_little_air and _compute_fraction(interior > 250) > 0.12


def _is_spine_anterior(gray: np.ndarray, lung: np.ndarray) -> bool:
    """Contrast in the heart can be brighter than the spine, so most slices and the lungs' shape must agree."""
    bone = gray > min(np.quantile(gray[(gray > TISSUE_GRAY_LEVEL) & ~lung], 0.6) + 22, 252)
    midline_bone = bone[..., 3 * GEOMETRY_SIZE // 8 : 5 * GEOMETRY_SIZE // 8].sum(axis=2)
    areas, votes, posterior_ratios = lung.sum(axis=(1, 2)), [], []
    for index in np.flatnonzero(areas > 0.4 * areas.max()):
        rows = np.flatnonzero(widths := lung[index].sum(axis=1))
        depth = (np.arange(GEOMETRY_SIZE) - rows[0]) / len(rows)  # 0 at the anterior edge of the lungs, 1 posterior
        anterior, posterior = (midline_bone[index, abs(depth - centre) < 0.225].sum() for centre in (0.075, 0.925))
        votes.append(anterior > 1.2 * posterior + 5)
        posterior_ratios.append(widths[depth > 0.6].sum() / widths[depth < 0.4].sum())
    return bool(np.mean(votes) > 0.75 and np.mean(posterior_ratios) < 1.15)


def _are_apices_inferior(lung: np.ndarray) -> bool:
    """The apices are closer to the midline than the bases, both on average and at their lateral edge.

    The edge is a median over slices, so neither a few slices of false lung nor fluid in the bases can reverse it.
    """
    column_distances = np.abs(np.arange(GEOMETRY_SIZE) - GEOMETRY_SIZE / 2)
    distances = column_distances[np.nonzero(lung)[2]]  # ordered from the first slice to the last
    edges = (lung.any(axis=1) * column_distances).max(axis=1)
    sixth, third = len(distances) // 6, len(edges) // 3
    is_top_lateral = distances[:sixth].mean() > 1.2 * distances[-sixth:].mean()
    return bool(is_top_lateral and np.median(edges[:third]) > 1.1 * np.median(edges[-third:]))


def _request_orientation(grid: Grid) -> str:
    return f"It specifies --orientation={grid.axis_codes}; pass the true directions of the file's axes."


def _suggest_orientation(grid: Grid, swapped_codes: str) -> str:
    flipped = grid.axis_codes.translate(str.maketrans(swapped_codes, swapped_codes[::-1]))
    mirrored = flipped.translate(str.maketrans("LR", "RL"))
    return f"Pass --orientation={flipped} or, if left and right are swapped too, --orientation={mirrored}."


def _select_interior(gray: np.ndarray, contour: np.ndarray) -> np.ndarray:
    """Returns the gray levels inside `contour`, sampled on the contour grid."""
    filled = cv2.drawContours(np.zeros((CONTOUR_GRID_SIZE,) * 2, np.uint8), [contour], 0, (1,), cv2.FILLED)
    return cv2.resize(gray, filled.shape, interpolation=cv2.INTER_NEAREST)[filled > 0]


def _dilate(mask: np.ndarray, diameter: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))) > 0


def _get_border(mask: np.ndarray) -> np.ndarray:
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def _compute_fraction(mask: np.ndarray) -> float:
    return np.count_nonzero(mask) / max(mask.size, 1)
