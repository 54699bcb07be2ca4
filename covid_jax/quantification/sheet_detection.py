"""Finds a thin bright sheet, such as a fissure, in a slab that is flattened along the sheet's expected position.

1. A matched filter scores planar patches of every offset and slope. Its local maxima are the candidates.
2. From each of several seeds, a Gaussian process grows over the candidates that agree with it in offset and slope.
3. The best surface is accepted if its evidence is high, and far higher than that of any other surface.

A slab has the axes x and u along the expected surface, and the offset from it. All lengths are millimetres.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

SAMPLE_SPACING_MM = 2.0  # along x and u
SEARCH_OFFSETS_MM = np.arange(-50, 51)
PATCH_SIZE, PATCH_STRIDE = 10, 4  # in samples
X_SLOPES, U_SLOPES = np.linspace(-0.75, 0.75, 7), np.linspace(-1, 1, 9)
SATURATION_HU_PER_MM = 15  # a steeper gradient counts no more, so a vessel cannot outweigh a faint sheet
VESSEL_PENALTY = 0.1  # vessels do not cross a fissure
CANDIDATE_QUANTILE = 0.92  # a relative threshold adapts to the scan's noise and reconstruction kernel
PRIOR_STDDEV_MM, CORRELATION_LENGTH_MM, KNOT_SPACING_MM = 14.0, 60.0, 24.0
NOISE_STDDEVS = np.array([1.2, 0.2, 0.2])  # of a candidate's offset and two slopes
PRIOR_WEIGHT = 3.3  # patches overlap, so their summed evidence is overstated
SEED_COUNT, MAX_ITERATIONS = 12, 14
MIN_EVIDENCE_RATIO = 2  # of the best surface to one with other inliers


class Candidates(NamedTuple):
    """Patches that may lie on the sheet, sorted by position."""

    positions: np.ndarray  # (n, 2): x and u
    observations: np.ndarray  # (n, 3): the offset, and its slopes along x and u
    evidence: np.ndarray  # (n,): log odds of lying on the sheet, if the patch agrees with it


class Hypothesis(NamedTuple):
    evidence: float
    is_inlier: np.ndarray  # for each candidate
    weights: np.ndarray  # of the SurfaceBasis


class SurfaceBasis(NamedTuple):
    """A low-rank Gaussian process on a grid from the origin: standard normal weights give a sample of its prior."""

    x: np.ndarray
    u: np.ndarray

    def compute_features(self, positions: np.ndarray) -> np.ndarray:
        """Returns the (n, weights) basis functions at (n, 2) `positions`."""
        x_features, u_features = map(_compute_axis_features, positions.T, self)
        return PRIOR_STDDEV_MM * (x_features[:, :, None] * u_features[:, None]).reshape(len(positions), -1)

    def compute_surface(self, weights: np.ndarray) -> np.ndarray:
        """Returns the (x, u) values of the surface with these `weights`."""
        x_features, u_features = map(_compute_axis_features, self, self)
        return PRIOR_STDDEV_MM * x_features @ weights.reshape(x_features.shape[1], -1) @ u_features.T

    def fit_surface(self, positions: np.ndarray, values: np.ndarray, noise_stddev: float) -> np.ndarray:
        """Returns the (x, u) posterior mean for `values` at (n, 2) `positions`. Far from them it is their mean."""
        features, mean = self.compute_features(positions), values.mean()
        precision = features.T @ features + noise_stddev**2 * np.eye(features.shape[1])
        return mean + self.compute_surface(np.linalg.solve(precision, features.T @ (values - mean)))


def _compute_axis_features(coordinates: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """Returns Nyström features of the Matérn 5/2 kernel, with knots along the whole `axis`."""
    knots = np.linspace(0, axis[-1], round(axis[-1] / KNOT_SPACING_MM) + 2)
    distances = abs(knots[:, None] - np.concatenate([knots, coordinates])) * np.sqrt(5) / CORRELATION_LENGTH_MM
    among_knots, to_coordinates = np.hsplit((1 + distances + distances**2 / 3) * np.exp(-distances), [len(knots)])
    return np.linalg.solve(np.linalg.cholesky(among_knots), to_coordinates).T


def find_sheet(hu: np.ndarray, mask: np.ndarray, basis: SurfaceBasis, min_evidence: float) -> np.ndarray | None:
    """Returns the sheet's (x, u) offsets on the grid of `basis`, or None if no surface stands out.

    `hu` and the boolean `mask` of the voxels to search are (x, u, SEARCH_OFFSETS_MM), at SAMPLE_SPACING_MM. A
    surface's evidence is the sum of its inliers' log odds, less the cost of its departure from the slab's centre.
    """
    patch_mask = mask[::PATCH_STRIDE, ::PATCH_STRIDE, 1:-1]
    if not patch_mask.any():
        return None
    candidates = _find_candidates(*_score_patches(hu, mask), patch_mask)
    if not len(candidates.evidence):
        return None
    best, *others = sorted(_grow_surfaces(candidates, basis), key=lambda hypothesis: -hypothesis.evidence)
    rivals = [other for other in others if (other.is_inlier & best.is_inlier).sum() < other.is_inlier.sum() / 4]
    if best.evidence < max([min_evidence, *(MIN_EVIDENCE_RATIO * rival.evidence for rival in rivals)]):
        return None
    return basis.compute_surface(best.weights)


def _score_patches(hu: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the score of the best patch at each (x, u, offset) but the outermost offsets, and its two slopes.

    A sheet is a rising edge with a falling edge 2 mm further on. The weaker edge is the score, so a step scores 0.
    """
    x_gradient, u_gradient, gradient = np.gradient(hu)
    # Unlike a vessel, a sheet hardly varies along the slab.
    variation = cv2.blur((x_gradient**2 + u_gradient**2).reshape(-1, hu.shape[2]), (5, 1)).reshape(hu.shape)
    scale = np.median(variation[mask]) / 2 + 1
    edges = np.clip(gradient / SATURATION_HU_PER_MM, -1, 1) * scale / (scale + variation)
    penalties = VESSEL_PENALTY * variation / (variation + 10 * scale)
    votes = np.rint(200 * mask * (np.stack([edges, -edges]) - penalties)).astype(np.int16)  # a patch's sum fits int16
    # The low byte holds the index of the slopes, so one running maximum also gives the argmax.
    packed, slopes = np.zeros((), np.int32), list[tuple[float, float]]()
    for x_slope, line_sums in _sum_along_lines(votes, X_SLOPES):
        for u_slope, (rising, falling) in _sum_along_lines(line_sums, U_SLOPES):
            scores = np.minimum(rising[..., :-2], falling[..., 2:]).astype(np.int32)
            packed = np.maximum(packed, scores << 8 | len(slopes))
            slopes.append((x_slope, u_slope))
    return packed >> 8, np.array(slopes)[packed & 255]


def _sum_along_lines(votes: np.ndarray, slopes: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """Yields each slope with the sums of (2, a, b, offsets) `votes` over lines along a, as (2, b, a, offsets)."""
    steps_mm = SAMPLE_SPACING_MM * (np.arange(PATCH_SIZE) - (PATCH_SIZE - 1) / 2)
    margin, length, offset_count = int(steps_mm[-1] * slopes.max()) + 1, votes.shape[1], votes.shape[3]
    padded = np.pad(votes, [(0, 0), (PATCH_SIZE // 2, PATCH_SIZE // 2), (0, 0), (margin, margin)])
    for slope in slopes:
        starts = enumerate(margin + np.rint(slope * steps_mm).astype(int))
        first, *others = (
            padded[:, step : step + length : PATCH_STRIDE, :, start : start + offset_count] for step, start in starts
        )
        yield slope, sum(others, first).swapaxes(1, 2)


def _find_candidates(scores: np.ndarray, slopes: np.ndarray, mask: np.ndarray) -> Candidates:
    """Returns the high local maxima of `scores` along the offset axis, refined by a parabola."""
    threshold = np.quantile(scores[mask], CANDIDATE_QUANTILE) + 1
    before, peak, after = scores[..., :-2], scores[..., 1:-1], scores[..., 2:]
    x, u, offset = indices = np.nonzero((peak > threshold) & (peak > before) & (peak >= after))
    before, peak, after = before[indices], peak[indices], after[indices]
    offsets_mm = SEARCH_OFFSETS_MM[offset + 2] + (before - after) / (before - 2 * peak + after) / 2
    positions = (np.column_stack([x, u]) * PATCH_STRIDE - 0.5) * SAMPLE_SPACING_MM
    evidence = np.minimum(4 * peak / threshold - 2, 10)  # 2 at the threshold; the cap keeps one bright patch in bounds
    return Candidates(positions, np.column_stack([offsets_mm, slopes[x, u, offset + 1]]), evidence)


def _grow_surfaces(candidates: Candidates, basis: SurfaceBasis) -> Iterator[Hypothesis]:
    """Yields a surface for each seed, by alternating Bayesian linear regression with the choice of its inliers."""
    positions, observations, evidence = candidates
    values, x_shifted, u_shifted = (basis.compute_features(positions + shift) for shift in ((0, 0), (1, 0), (0, 1)))
    # Features and targets are in standard deviations of the noise.
    features = (np.stack([values, x_shifted - values, u_shifted - values]) / NOISE_STDDEVS[:, None, None]).astype("f4")
    targets, identity = (observations / NOISE_STDDEVS).T.astype("f4"), np.eye(values.shape[1], dtype="f4")
    _, first_indices, position_indices = np.unique(positions, axis=0, return_index=True, return_inverse=True)
    seed_priorities = evidence - (observations[:, 0] / PRIOR_STDDEV_MM) ** 2 / 2
    for _ in range(SEED_COUNT):
        is_inlier = is_seed = np.arange(len(evidence)) == seed_priorities.argmax()
        for iteration in range(MAX_ITERATIONS):
            design = features[:, is_inlier].reshape(-1, len(identity))
            covariance = np.linalg.inv(design.T @ design + identity)
            weights = covariance @ (design.T @ targets[:, is_inlier].ravel())
            variances = 1 + (features[0] @ covariance * features[0]).sum(axis=1)
            offset_errors, x_errors, u_errors = (targets - features @ weights) ** 2
            gains = evidence - (offset_errors / variances + np.log(variances) + x_errors + u_errors) / 2
            is_best = gains == np.maximum.reduceat(gains, first_indices)[position_indices]
            # The surface first grows where it is well predicted, and bridges gaps later.
            previous, is_inlier = is_inlier, is_best & (gains > 0) & (variances < (4 + 2 * iteration) ** 2)
            if np.array_equal(previous, is_inlier):
                break
        seed_priorities[is_inlier | is_seed] = -np.inf
        yield Hypothesis(float(gains[is_inlier].sum() - PRIOR_WEIGHT * weights @ weights / 2), is_inlier, weights)
