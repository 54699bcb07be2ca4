"""Synthetic chest CT for the demo and the tests. Scores on phantoms show that a network learns, not how well."""

from typing import NamedTuple

import cv2
import numpy as np

from covid_jax.ct.scan import LEFT, RIGHT, Grid

FIELD_OF_VIEW_MM, LENGTH_MM = 360.0, 300.0
GROUND_GLASS_HU, CONSOLIDATION_HU = (-600, -420), (-150, -30)


class Phantom(NamedTuple):
    hu: np.ndarray  # int16 (depth, size, size), in axial order
    lesion: np.ndarray  # bool
    lung: np.ndarray  # uint8: 0, LEFT or RIGHT
    grid: Grid


def make_phantom(seed: int, *, healthy: bool = False, size: int = 192, depth: int = 12) -> Phantom:
    """Returns a chest of `depth` slices of `size` x `size` pixels, determined by `seed`. `healthy` omits lesions."""
    rng = np.random.default_rng(seed)
    axes = (np.linspace(-1, 1, length, dtype=np.float32) for length in (depth, size, size))
    z, y, x = np.meshgrid(*axes, indexing="ij", sparse=True)
    z *= (depth - 1) / depth
    x_radius, y_radius = rng.uniform(0.78, 0.9), rng.uniform(0.55, 0.66)
    body_x, body_y = (x - rng.uniform(-0.04, 0.04)) / x_radius, (y - rng.uniform(-0.08, 0.02)) / y_radius

    def make_ellipsoid(centre: tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        """Returns the squared normalized distance (below 1 inside). The body's cross-section is the unit circle."""
        dz, dy, dx = ((axis - c) / r for axis, c, r in zip((z, body_y, body_x), centre, radii, strict=True))
        return dz**2 + dy**2 + dx**2

    def sample_texture(cell_count: int) -> np.ndarray:
        noise = rng.standard_normal((depth, cell_count, cell_count), np.float32)
        return np.stack([cv2.resize(image, (size, size), interpolation=cv2.INTER_CUBIC) for image in noise])

    body = make_ellipsoid((0, 0, 0), (np.inf, 1, 1))
    hu = np.select([body < 0.85, body < 1], [40, -100], -1000).astype(np.float32)
    hu[np.broadcast_to((abs(y - 0.85 + 0.15 * x**2) < 0.012) & (abs(x) < 0.8), hu.shape)] = 200  # scanner table
    hu[make_ellipsoid((0, 0.62, 0), (np.inf, 0.16, 0.11)) < 1] = 500  # spine

    heart = make_ellipsoid((0.3, -0.25, 0.12), (0.55, 0.38, 0.3)) < 1
    lung = np.zeros(hu.shape, np.uint8)
    for label, sign in ((LEFT, 1), (RIGHT, -1)):
        radii = (rng.uniform(0.85, 0.95), rng.uniform(0.62, 0.7), rng.uniform(0.3, 0.35))
        lung[(make_ellipsoid((0, 0.02, 0.47 * sign), radii) < 1) & ~heart] = label
    in_lung = lung > 0
    hu[in_lung] = (rng.uniform(-880, -810) + 15 * sample_texture(24))[in_lung]

    lesion = np.zeros(hu.shape, bool)
    roughness = 0.2 * sample_texture(20)
    for _ in range(0 if healthy else rng.integers(3, 7)):
        centre = (rng.uniform(-0.5, 0.5), rng.uniform(-0.2, 0.5), rng.choice([-1, 1]) * rng.uniform(0.45, 0.68))
        radius = rng.uniform(0.12, 0.26)
        patch = in_lung & (make_ellipsoid(centre, (2.2 * radius, 1.3 * radius, radius)) + roughness < 1)
        density = rng.uniform(*(CONSOLIDATION_HU if rng.random() < 0.3 else GROUND_GLASS_HU))
        hu[patch] = density + 150 * roughness[patch]
        lesion |= patch
    hu[in_lung & (sample_texture(size // 3) > 2.1)] = -50  # vessels

    hu = np.stack([cv2.GaussianBlur(image, (0, 0), 0.6) for image in hu]) + rng.normal(0, rng.uniform(8, 22), hu.shape)
    grid = Grid.from_axial_spacing((LENGTH_MM / depth, FIELD_OF_VIEW_MM / size, FIELD_OF_VIEW_MM / size), hu.shape)
    return Phantom(hu.clip(-1024).round().astype(np.int16), lesion, lung, grid)
