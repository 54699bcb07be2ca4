"""Cross-validates the lobe estimator, then fits its weights to all masks.

usage: python -m recipes.lobes DIRECTORY OUT.safetensors

DIRECTORY has one NIfTI lobe mask per patient, with the labels of `LOBE_LABELS`.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from safetensors.numpy import save_file
from scipy import ndimage, optimize, special
from scipy.spatial.transform import Rotation

from covid_jax.ct.scan import LEFT, RIGHT, Grid
from covid_jax.quantification import lobes
from covid_jax.quantification.lobes import LOBE_LABELS, LOBES_BY_SIDE, compute_monomials
from covid_jax.quantification.measures import compute_lobe_score

CREDIT = "Fitted to the lobe masks of Tang, Zhang and Xie (arXiv 1903.09879), copyright DeepVoxel. CC BY-NC-SA 4.0."
EXAMPLES_PER_LUNG, POINTS_PER_EXAMPLE = 6, 1000
ROTATION_STDDEV_DEGREES, WARP_STDDEV = 1.5, 0.01
QUADRATIC_TERM_COUNT = 10  # the leading monomials; only their coefficients depend on the lung's shape
PCA_COMPONENT_COUNT, L2_PENALTY = 60, 1e-3
FOLD_COUNT = 10

LungExample = tuple[np.ndarray, np.ndarray, np.ndarray]  # shape features, points' monomials, points' lobe indices


class LobeMask(NamedTuple):
    labels: np.ndarray  # (slices, rows, columns), in axial orientation
    spacing: np.ndarray  # mm


def read_lobe_mask(path: Path) -> LobeMask:
    image = nibabel.Nifti1Image.from_filename(path)
    grid = Grid(image.affine, image.shape)
    return LobeMask(np.ascontiguousarray(grid.to_axial(np.asarray(image.dataobj, np.uint8))), grid.spacing)


def is_typical(mask: LobeMask) -> bool:
    """Returns False if the middle lobe is posterior to the upper lobe. Such masks are evaluated, but not fitted."""
    upper, middle = (np.nonzero(mask.labels == LOBE_LABELS[name])[1].mean() for name in ("right_upper", "right_middle"))
    return bool(middle < upper)


def sample_examples(mask: LobeMask, side: int, rng: np.random.Generator) -> Iterator[LungExample]:
    """Yields examples of the lung on `side`, each augmented by a small random rotation and quadratic warp."""
    lungs = {lung_side: np.isin(mask.labels, labels) for lung_side, labels in LOBES_BY_SIDE.items()}
    points = {lung_side: np.argwhere(lung) * mask.spacing for lung_side, lung in lungs.items()}
    roll = lobes.compute_roll_angle(points[LEFT].mean(axis=0), points[RIGHT].mean(axis=0))
    centered, labels = points[side] - points[side].mean(axis=0), mask.labels[lungs[side]] - LOBES_BY_SIDE[side][0]
    point_weights = np.full(len(centered), 1 / len(centered))
    for _ in range(EXAMPLES_PER_LUNG):
        rotated = Rotation.from_rotvec(rng.normal(0, ROTATION_STDDEV_DEGREES, 3), degrees=True).apply(centered)
        stddev, warp = rotated.std(axis=0), rng.normal(0, WARP_STDDEV, (QUADRATIC_TERM_COUNT, 3))
        warped = rotated + stddev * (compute_monomials(rotated / stddev)[:, :QUADRATIC_TERM_COUNT] @ warp)
        coordinates = lobes.LungCoordinates.from_points(warped, point_weights, roll)(warped)
        indices = rng.integers(len(centered), size=POINTS_PER_EXAMPLE)
        shape_features = lobes.compute_shape_features(coordinates, point_weights)
        yield shape_features, compute_monomials(coordinates[indices]), labels[indices]


def fit_logistic_regression(examples: Sequence[LungExample]) -> np.ndarray:
    """Returns (1001 shape features, 20 monomials, lobes) weights, with PCA and an L2 penalty on the shape features."""
    shapes, monomials, labels = map(np.stack, zip(*examples, strict=True))
    mean = shapes.mean(axis=0)
    _, singular_values, components = np.linalg.svd(shapes - mean, full_matrices=False)
    projection = components[:PCA_COMPONENT_COUNT].T * np.sqrt(len(shapes)) / np.linalg.norm(singular_values)
    projection[-1] = -mean @ projection  # the last shape feature is the constant 1, so this centres the features
    projection = np.column_stack([np.eye(len(mean))[-1], projection])
    features, one_hot = shapes @ projection, np.eye(labels.max() + 1)[labels]
    weight_shape = features.shape[1], monomials.shape[-1], one_hot.shape[-1]
    trainable, penalty = np.ones(weight_shape), np.full(weight_shape, L2_PENALTY)
    trainable[1:, QUADRATIC_TERM_COUNT:], penalty[0] = 0, 1e-5

    def compute_loss_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat_weights.reshape(weight_shape)
        log_probs = special.log_softmax(monomials @ np.tensordot(features, weights, 1), axis=-1)
        gradient = np.tensordot(features.T, monomials.swapaxes(1, 2) @ (np.exp(log_probs) - one_hot), 1) / labels.size
        loss = -(log_probs * one_hot).sum() / labels.size + (penalty * weights**2).sum() / 2
        return loss, (trainable * (gradient + penalty * weights)).ravel()

    result = optimize.minimize(
        compute_loss_and_gradient, np.zeros(trainable.size), jac=True, method="L-BFGS-B", options={"maxiter": 100}
    )
    return np.tensordot(projection, result.x.reshape(weight_shape), 1).astype(np.float32)


def fit_lobe_weights(masks: Sequence[LobeMask]) -> dict[str, np.ndarray]:
    """Returns the weights for each side, as `lobes.estimate_lobes` takes them."""
    rng, typical_masks, weights = np.random.default_rng(0), list(filter(is_typical, masks)), {}
    for side in LOBES_BY_SIDE:
        examples = [example for mask in typical_masks for example in sample_examples(mask, side, rng)]
        weights[str(side)] = fit_logistic_regression(examples)
    return weights


def score_lobe_estimate(
    mask: LobeMask, weights: Mapping[str, np.ndarray] | None = None, lesion_mask_count: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each lobe's Dice, and the absolute errors in ct_score for synthetic lesions in 2 to 80% of the lungs."""
    sides = lobes.SIDE_BY_LOBE[mask.labels]
    prediction = lobes.estimate_lobes(sides, np.arange(len(sides)) * mask.spacing[0], mask.spacing[1:], weights)
    assert prediction is not None
    prediction, ground_truth, rng = prediction[sides > 0], mask.labels[sides > 0], np.random.default_rng(0)

    def count_voxels(labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=6)[1:]

    def compute_ct_score(labels: np.ndarray, lesion: np.ndarray) -> int:
        return sum(map(compute_lobe_score, 100 * count_voxels(labels[lesion]) / count_voxels(labels)))

    errors = []
    for fraction in np.geomspace(0.02, 0.8, lesion_mask_count):
        noise = ndimage.gaussian_filter(rng.standard_normal(sides.shape, np.float32), 12 / mask.spacing)[sides > 0]
        lesion = noise < np.quantile(noise, fraction)
        errors.append(abs(compute_ct_score(prediction, lesion) - compute_ct_score(ground_truth, lesion)))
    intersections = count_voxels(ground_truth[prediction == ground_truth])
    return 2 * intersections / (count_voxels(prediction) + count_voxels(ground_truth)), np.array(errors)


def main(directory: str, output_path: str) -> None:
    masks = [read_lobe_mask(path) for path in sorted(Path(directory).glob("*.nii.gz"))]
    scores = []
    for fold in range(FOLD_COUNT):
        weights = fit_lobe_weights([mask for index, mask in enumerate(masks) if index % FOLD_COUNT != fold])
        scores += [(is_typical(mask), *score_lobe_estimate(mask, weights)) for mask in masks[fold::FOLD_COUNT]]
    typical, dice, errors = map(np.array, zip(*scores, strict=True))
    print(f"Cross-validated Dice of {len(masks)} patients: {dice.mean():.3f}, by lobe {dice.mean(axis=0).round(3)}")
    print(f"Median: {np.median(dice.mean(axis=1)):.3f}. The {typical.sum()} typical masks: {dice[typical].mean():.3f}")
    print(f"Mean absolute error of ct_score: {errors.mean():.2f}, at most 1 for {np.mean(errors <= 1):.0%} of lesions")
    save_file(fit_lobe_weights(masks), output_path, {"credit": CREDIT})


if __name__ == "__main__":
    main(*sys.argv[1:])
