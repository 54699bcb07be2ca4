"""The synthetic dataset `phantom`. It is written as NIfTI files, so that it takes the same code path as real scans."""

from pathlib import Path

import numpy as np

from covid_jax.ct import phantom
from covid_jax.ct.io import nifti
from covid_jax.utils.filesystem import get_cache_directory, hash_file, write_csv


def write_phantoms(directory: Path, count: int = 30, *, size: int = 192, depth: int = 10) -> Path:
    """Writes `count` patients of shape (`depth`, `size`, `size`) to `directory`, and returns the manifest's path.

    Every third patient is healthy. The split is 60/20/20, in patient order.
    """
    rows = []
    for index in range(count):
        name, healthy = f"phantom_{index:02}", index % 3 == 2
        chest = phantom.make_phantom(index, healthy=healthy, size=size, depth=depth)
        paths = {column: f"{column}s/{name}.nii.gz" for column in ("image", "mask", "lung")}
        for path, volume in zip(paths.values(), (chest.hu, chest.lesion.astype(np.uint8), chest.lung), strict=True):
            nifti.write_volume(directory / path, volume, chest.grid)
        split = ("train", "train", "train", "val", "test")[index * 5 // count]
        rows.append(paths | {"label": "normal" if healthy else "covid", "patient": name, "split": split})
    write_csv(directory / "manifest.csv", rows)
    return directory / "manifest.csv"


def get_phantom_manifest() -> Path:
    """Returns the cached dataset's manifest. The cache key is the generator's source code, so it is never stale."""
    key = hash_file(phantom.__file__)[:8] + hash_file(__file__)[:8]
    manifest = get_cache_directory("phantoms") / key / "manifest.csv"
    return manifest if manifest.exists() else write_phantoms(manifest.parent)
