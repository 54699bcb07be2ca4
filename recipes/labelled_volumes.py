"""A volume with its masks in memory, which the recipe reslices and writes as a row of a training manifest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import SimpleITK

from covid_jax.ct.io import nifti
from covid_jax.ct.scan import Grid, Volume
from covid_jax.data.case import DatasetCase
from covid_jax.data.targets import EFFUSION, KINDS, LESION, LUNG, UNKNOWN

ManifestRow = dict[str, object]


@dataclass(frozen=True)
class LabelledVolume:
    patient: str
    split: str
    hu: np.ndarray  # int16 (slices, rows, columns), from head to feet
    spacing: np.ndarray  # in mm, between slices, rows and columns
    masks: Mapping[str, np.ndarray]  # uint8, by target. Only the lesion's may contain UNKNOWN.

    @classmethod
    def from_case(cls, case: DatasetCase) -> Self:
        scan = case.read_scan()
        assert isinstance(scan, Volume), f"{case.image} is not a volume"
        masks = case.read_ground_truth(scan, [LESION, LUNG, KINDS, EFFUSION]).masks
        return cls(case.patient, str(case.split), scan.hu, scan.grid.spacing, masks)

    @property
    def scan(self) -> Volume:
        return Volume(self.hu, Grid.from_axial_spacing(list(self.spacing), self.hu.shape))

    def update_masks(self, **masks: np.ndarray) -> Self:
        """Returns a copy with `masks` added or replaced."""
        return replace(self, masks={**self.masks, **{name: mask.astype(np.uint8) for name, mask in masks.items()}})

    def reslice(self, count: int, stride: int) -> Self:
        """Averages `count` adjacent slices, every `stride` slices. A voxel that covers an UNKNOWN one is UNKNOWN."""
        masks = {name: average_slices(mask, count, stride) for name, mask in self.masks.items()}
        masks = {name: np.where(mask > 1, np.uint8(UNKNOWN), mask) for name, mask in masks.items()}
        hu, spacing = average_slices(self.hu, count, stride), self.spacing * [stride, 1, 1]
        return replace(self, hu=hu, spacing=spacing, masks=masks)

    def sample_slab(self, weights: np.ndarray, length: int, rng: np.random.Generator) -> Self:
        """Returns `length` adjacent slices, around one that is sampled in proportion to `weights`."""
        centre = int(rng.choice(len(self.hu), p=weights / weights.sum()))
        start = max(min(centre - length // 2, len(self.hu) - length), 0)
        slab = slice(start, start + length)
        return replace(self, hu=self.hu[slab], masks={name: mask[slab] for name, mask in self.masks.items()})

    def write_files(self, directory: Path, stem: str) -> ManifestRow:
        """Writes the image and the masks under `directory`, and returns their manifest row."""
        grid, paths = self.scan.grid, {}
        for name, volume in {"image": self.hu, **self.masks}.items():
            column = "mask" if name == LESION.name else name
            paths[column] = f"{column}/{stem}.nii.gz"
            nifti.write_volume(directory / paths[column], volume, grid)
        if UNKNOWN in self.masks[LESION.name]:
            paths["mask"] = str(_convert_to_named_segments(directory / paths["mask"]).relative_to(directory))
        return {**paths, "patient": self.patient, "split": self.split}


def average_slices(volume: np.ndarray, count: int, stride: int) -> np.ndarray:
    """Returns the rounded mean of `count` adjacent slices, every `stride` slices. For a mask, a majority vote."""
    means = np.lib.stride_tricks.sliding_window_view(volume, count, axis=0)[::stride].mean(axis=-1)
    return np.floor(means + 0.5).astype(volume.dtype)


def _convert_to_named_segments(nifti_path: Path) -> Path:
    """Replaces a lesion mask with a Slicer segmentation, because only a segment's name can mark it as ignored."""
    image, path = SimpleITK.ReadImage(nifti_path), nifti_path.with_suffix("").with_suffix(".seg.nrrd")
    for index, (name, value) in enumerate({"lesion": 1, "ignore": UNKNOWN}.items()):
        for key, text in {"Name": name, "LabelValue": value, "Layer": 0}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    SimpleITK.WriteImage(image, path, useCompression=True)
    nifti_path.unlink()
    return path
