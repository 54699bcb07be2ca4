"""The view classifier's examples: axial slices, reformats and simulated radiographs, and their augmentation."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from covid_jax.ct.body import TISSUE_GRAY_LEVEL
from covid_jax.ct.intensity import window
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.preprocess import AIR_GRAY_LEVEL
from covid_jax.ct.view_classifier import VIEWS
from covid_jax.data.sources import find_cases
from covid_jax.utils import filesystem
from recipes.chests import MIN_STACK_LENGTH

SIZE = 128  # twice the network's input, which leaves room to crop
PLANE_COUNT, PROJECTION_COUNT = 48, 24  # for each patient's volume, and for each view
PHANTOM_SEEDS, PHANTOM_PLANE_COUNT = range(1000, 1016), 6  # the demo's input must pass too
TEXT_CHARACTERS = list("LRAPSI0123456789 :/kVm")

Example = tuple[str, np.ndarray]  # one of VIEWS, and a uint8 (SIZE, SIZE) image


class ViewImages(NamedTuple):
    images: np.ndarray  # uint8 (N, SIZE, SIZE)
    labels: np.ndarray  # indices into VIEWS
    splits: np.ndarray
    patients: np.ndarray

    def select_split(self, split: str) -> "ViewImages":
        return ViewImages(*(array[self.splits == split] for array in self))


def load_view_images(sources: Sequence[str], cache_path: Path) -> ViewImages:
    """Returns the examples of the data `sources`, split as their manifests say, and cached at `cache_path`."""
    if not cache_path.exists():
        rng = np.random.default_rng(0)
        rows = [row for source in sources for row in _generate_source_rows(source, rng)]
        for seed in PHANTOM_SEEDS:
            hu = make_phantom(seed, healthy=seed % 4 == 0, size=SIZE, depth=24).hu
            examples = [
                *_sample_axial(hu, 2 * PHANTOM_PLANE_COUNT),
                *generate_non_axial(hu, rng, PHANTOM_PLANE_COUNT, 2),
            ]
            rows += [(image, VIEWS.index(view), "train", "phantom") for view, image in examples]
        np.savez(buffer := io.BytesIO(), *map(np.array, zip(*rows, strict=True)))
        filesystem.write_atomic(cache_path, buffer.getvalue())
    with np.load(cache_path) as arrays:
        return ViewImages(*arrays.values())


def _generate_source_rows(source: str, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, int, str, str]]:
    """Yields the fields of ViewImages. A scan that `source` lists as 2D images, from feet to head, is stacked."""
    cases_by_scan = defaultdict(list)
    for case in reversed(find_cases(source)):
        cases_by_scan[case.split or "test", case.patient, case.scan or case.name].append(case)
    for (split, patient, _), cases in cases_by_scan.items():
        slices = [_resize_image(image) for case in cases for image in case.read_scan().hu]
        examples = list(_sample_axial(slices, PLANE_COUNT if split == "train" else len(slices)))
        if len(slices) >= MIN_STACK_LENGTH:
            examples += generate_non_axial(np.stack(slices), rng)
        yield from ((image, VIEWS.index(view), split, patient) for view, image in examples)


def _sample_axial(slices: Sequence[np.ndarray] | np.ndarray, count: int) -> Iterator[Example]:
    for index in np.unique(np.linspace(0, len(slices) - 1, count).round().astype(int)):
        yield "axial", window(slices[index])


def generate_non_axial(
    hu: np.ndarray, rng: np.random.Generator, plane_count: int = PLANE_COUNT, projection_count: int = PROJECTION_COUNT
) -> Iterator[Example]:
    """Yields evenly spaced reformats through the lungs of `hu` (slices, rows, columns), then random projections."""
    gray = window(hu)
    # The air that is not connected to the slice's border locates the lungs well enough.
    air = np.pad(gray < TISSUE_GRAY_LEVEL, ((0, 0), (1, 1), (1, 1)), constant_values=True)
    components = (ndimage.label(image)[0][1:-1, 1:-1] for image in air)
    lung_coordinates = np.nonzero(np.stack([labels > 1 for labels in components]))
    for axis, view in ((1, "coronal"), (2, "sagittal")):
        first, last = np.quantile(lung_coordinates[axis], (0.01, 0.99))
        for index in np.linspace(first, last, plane_count):
            yield view, _resize_image(gray.take(round(index), axis))
    subsampled = hu[:: -(-len(hu) // 100)].clip(-1000).astype(np.float32)
    for index in range(projection_count):
        yield "projection", simulate_radiograph(subsampled, 90 * (index % 4 == 3) + rng.normal(0, 5), rng)


def simulate_radiograph(hu: np.ndarray, angle: float, rng: np.random.Generator) -> np.ndarray:
    """Projects `hu` at `angle` degrees from the front, with a random bone contrast and detector post-processing."""
    rotation = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), angle, 1)
    attenuation = hu + 1000 + rng.uniform(0, 10) * (hu - 120).clip(0, 400)
    image = _resize_image(
        np.stack([cv2.warpAffine(plane, rotation, (SIZE, SIZE)).sum(axis=0) for plane in attenuation])
    )
    image -= rng.uniform(0, 0.6) * cv2.GaussianBlur(image, (0, 0), rng.uniform(4, 14))  # dynamic range compression
    low, high = np.quantile(image, (rng.uniform(0, 0.15), rng.uniform(0.96, 1)))
    gray = (255 * ((image - low) / (high - low)).clip(0, 1)).astype(np.uint8)
    equalized = cv2.equalizeHist(gray) if rng.random() < 0.5 else cv2.createCLAHE(3, (4, 4)).apply(gray)
    weight = rng.random()
    return cv2.addWeighted(equalized, weight, gray, 1 - weight, 0)


def _resize_image(image: np.ndarray) -> np.ndarray:
    """Resizes each axis of `image` to SIZE, by averaging if it is longer and by interpolation if it is shorter."""
    image = cv2.resize(image, np.minimum(image.shape[::-1], SIZE).tolist(), interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (SIZE, SIZE))


def augment_image(image: np.ndarray, view: str, rng: np.random.Generator) -> np.ndarray:
    """Returns `image`, which shows `view`, as an export or a published figure might have it."""
    image = _augment_geometry(image, view, rng)
    image = cv2.LUT(image, _sample_tone_curve(rng))
    if rng.random() < 0.25:  # thick slices or a low resolution, on either axis, must not give the view away
        image = cv2.blur(image, rng.integers(1, 5, 2).tolist())
    if rng.random() < 0.25:  # side bars, or the margins of a figure
        top, bottom, left, right = (rng.random(4) * 0.3 * SIZE * (rng.random(2) < 0.6).repeat(2)).astype(int).tolist()
        level = (0, 0, 255, int(rng.integers(256)))[rng.integers(4)]
        padded = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(level,))
        image = cv2.resize(padded, (SIZE, SIZE))
    for _ in range(rng.integers(1, 5) if rng.random() < 0.3 else 0):
        text = "".join(TEXT_CHARACTERS[index] for index in rng.integers(len(TEXT_CHARACTERS), size=rng.integers(1, 9)))
        origin, level = rng.integers(-8, SIZE, 2).tolist(), 255 * (rng.random() < 0.8)
        cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, (0.15, 0.25, 0.4)[rng.integers(3)], (level,))
    return image


def _augment_geometry(image: np.ndarray, view: str, rng: np.random.Generator) -> np.ndarray:
    """Crops, stretches, rotates and flips. Axial images vary most, since rejecting one is the worse error."""
    is_axial = view == "axial"
    half_size = np.exp(rng.uniform(-0.3, 0.2) + rng.uniform(-0.15, 0.15, 2))  # 1 is the whole image
    centre = rng.normal(0, 0.07, 2)
    angle = rng.normal(0, 0.07)
    variant = rng.random()
    if variant < 0.08:  # a large field of view
        half_size *= rng.uniform(1.2, 1.8)
    elif is_axial and variant < 0.15:  # one lung
        half_size[0], centre[0] = half_size[0] * 0.55, centre[0] + np.sign(centre[0]) * 0.4
    elif is_axial and variant < 0.27:  # a rolled patient
        angle = rng.uniform(-np.pi, np.pi)
    elif not is_axial and variant < 0.25:  # the image extends into the abdomen
        half_size[1], centre[1] = half_size[1] * 1.3, centre[1] + 0.25
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    source = (corners * half_size + rng.normal(0, 0.05, (4, 2))) @ rotation + centre
    target = corners[:, ::-1] if rng.random() < 0.1 else corners  # an array that was saved without reorienting it
    target = target * np.where(rng.random(2) < (0.5, 0.15), -1, 1)
    matrix = cv2.getPerspectiveTransform(*(((points + 1) * SIZE / 2).astype(np.float32) for points in (source, target)))
    border = cv2.BORDER_REPLICATE if rng.random() < 0.6 else cv2.BORDER_CONSTANT
    fill = AIR_GRAY_LEVEL * (rng.random() < 0.5)
    return cv2.warpPerspective(image, matrix, (SIZE, SIZE), borderMode=border, borderValue=(fill,))


def _sample_tone_curve(rng: np.random.Generator) -> np.ndarray:
    """Returns a uint8 lookup table: mostly another lung window, and sometimes a soft-tissue window or an inversion."""
    low, high = (rng.uniform(-20, 60), rng.uniform(185, 290)) if rng.random() < 0.95 else (rng.uniform(90, 185), 260)
    levels = ((np.arange(256) - low) / (high - low)).clip(0, 1) ** np.exp(rng.normal(0, 0.3))
    return (255 * (1 - levels if rng.random() < 0.03 else levels)).astype(np.uint8)
