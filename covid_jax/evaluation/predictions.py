"""The directory predictions/: the masks that were scored, on each input's grid, and an index of what they cover."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import numpy as np
from etils import epath

from covid_jax.ct.io import image_files, nifti
from covid_jax.ct.io.discovery import get_stem
from covid_jax.ct.masks import read_mask
from covid_jax.ct.scan import Scan, Volume
from covid_jax.data.case import DatasetCase
from covid_jax.data.targets import LESION, LUNG, Target
from covid_jax.errors import UserError, translate_read_errors
from covid_jax.inference.postprocess import Masks
from covid_jax.runs import migrations
from covid_jax.runs.run_directory import read_json
from covid_jax.settings import Config, make_paths_absolute
from covid_jax.utils import filesystem

INDEX_FILENAME = "predictions.json"
READING_KEYS = ("source", "lesion_values", "to_hu", "orientation")  # of `config.data`
VOLUME_SUFFIX, IMAGE_SUFFIX = ".nii.gz", ".png"


@dataclass(frozen=True)
class SavedPredictions:
    """A lesion mask is named like its image, and each other target's mask is in a subdirectory of the target's name."""

    directory: epath.Path
    stems: Mapping[str, str]  # by case name, the lesion mask's relative path without a suffix
    slices: Mapping[str, Sequence[int] | None]  # by case name, the indices that were scored; None is all
    targets: Sequence[Target]  # those that were scored
    data_config: Config  # the `READING_KEYS` with which the ground truth was read
    split: str
    leaking: bool

    @classmethod
    def create(
        cls,
        directory: epath.Path,
        cases: Mapping[DatasetCase, Sequence[int] | None],
        targets: Sequence[Target],
        data_config: Config,
        split: str,
    ) -> Self:
        """Removes earlier predictions from `directory`, and writes the index of `cases`. Other files are kept."""
        if previous := cls.load(directory):
            previous._remove_masks()
        elif directory.exists() and any(not path.name.startswith(".") for path in directory.iterdir()):
            raise UserError(f"{directory} holds files that covid-jax did not write. Move them, or use another --out.")
        options = make_paths_absolute({"data": {key: data_config[key] for key in READING_KEYS}})["data"]
        slices = {case.name: indices for case, indices in cases.items()}
        leaking = data_config.get("split_by") == "slice"
        predictions = cls(directory, _assign_stems(list(cases)), slices, targets, options, split, leaking)
        index = {key: value for key, value in vars(predictions).items() if key != "directory"}
        index |= {"format": migrations.FORMAT_VERSION, "targets": list(map(asdict, targets))}
        filesystem.write_json(directory / INDEX_FILENAME, index)  # first, so that an interrupted write is replaced too
        return predictions

    @classmethod
    def load(cls, directory: epath.Path) -> Self | None:
        """Returns the predictions in `directory`, or None if it has no index of covid-jax."""
        if not (path := directory / INDEX_FILENAME).exists() or "stems" not in (index := read_json(path)):
            return None
        migrations.check_format(index, path)
        with translate_read_errors(path, KeyError, TypeError):
            targets = [Target(item["name"], tuple(item["classes"]), item["parent"]) for item in index["targets"]]
            fields = {key: value for key, value in index.items() if key not in ("format", "targets")}
            return cls(directory, targets=targets, **fields)

    def write_masks(self, case: DatasetCase, scan: Scan, masks: Masks) -> None:
        """Writes the `masks` of `case`: NIfTI for a volume, and otherwise PNG, in which one class is 255."""
        for target in self._list_stored_targets():
            if isinstance(scan, Volume):
                path = self._get_path(case.name, target, VOLUME_SUFFIX)
                nifti.write_volume(path, np.asarray(masks[target.name]), scan.grid)
            else:
                (image,) = scan.to_input_orientation(masks[target.name])
                content = image_files.encode_png(image * np.uint8(255 if len(target.classes) == 1 else 1))
                filesystem.write_atomic(self._get_path(case.name, target, IMAGE_SUFFIX), content)

    def read_masks(self, case: DatasetCase, scan: Scan) -> Masks:
        """Returns the masks that `write_masks` was given."""
        suffix, masks = VOLUME_SUFFIX if isinstance(scan, Volume) else IMAGE_SUFFIX, {}
        for target in self._list_stored_targets():
            mask = read_mask(Path(self._get_path(case.name, target, suffix)), scan)
            masks[target.name] = mask.extract_classes(target.name, target.classes)
        return masks

    def _list_stored_targets(self) -> list[Target]:
        """Includes the lungs, which a model without that output takes from the bundled one."""
        return list(dict.fromkeys([*self.targets, LUNG]))

    def _get_path(self, case_name: str, target: Target, suffix: str) -> epath.Path:
        stem = PurePosixPath(self.stems[case_name])
        path = stem.parent / ("" if target == LESION else target.name) / f"{stem.name}{suffix}"
        return self.directory.joinpath(*_list_safe_parts(path))

    def _remove_masks(self) -> None:
        for name in self.stems:
            for target in self._list_stored_targets():
                for suffix in (VOLUME_SUFFIX, IMAGE_SUFFIX):
                    self._get_path(name, target, suffix).unlink(missing_ok=True)


def _assign_stems(cases: Sequence[DatasetCase]) -> dict[str, str]:
    """Names each case by its image's stem or, if another one shares that, by its path in the source."""
    stems = {case.name: get_stem(case.image) for case in cases}
    counts = Counter(stem.casefold() for stem in stems.values())
    used_paths = Counter[str]()
    for name, stem in stems.items():
        parents = _list_safe_parts(PurePosixPath(name).parent) if counts[stem.casefold()] > 1 else []
        path = "/".join([*parents, stem])
        used_paths[path.casefold()] += 1  # a.png and a.jpg would still collide
        stems[name] = path if (count := used_paths[path.casefold()]) == 1 else f"{count}/{path}"
    return stems


def _list_safe_parts(path: PurePosixPath) -> list[str]:
    """Omits the parts that would lead out of a directory: a manifest may hold absolute paths and `..`."""
    return [part for part in path.parts if part not in (path.anchor, "..")]
