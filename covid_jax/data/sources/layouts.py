"""Datasets without a manifest, recognized by their directory layout."""

import re
from dataclasses import replace
from pathlib import Path

from covid_jax.ct.io import is_volume_file
from covid_jax.ct.io.discovery import get_stem
from covid_jax.ct.label_map import LabelMap, read_dataset_json
from covid_jax.data.case import SPLIT_ALIASES, DatasetCase
from covid_jax.data.sources.pairing import find_ground_truth_masks, list_images, pair_images_with_masks
from covid_jax.errors import UserError, format_list
from covid_jax.utils.filesystem import list_visible_entries

Directories = dict[str, Path]  # by lowercase name
# Directories that annotation tools export beside the images (Pascal VOC, CamVid, Cityscapes). They are not classes.
ANNOTATION_DIRECTORY = re.compile(r"segmentation(s|class|object)?|annotations?|\w*annot|gt(fine)?|labels?|masks?")


def read_layout(root: Path, min_class_count: int = 2) -> list[DatasetCase]:
    """Returns the cases under `root`. `patient` is empty where the layout does not define it."""
    directories = {entry.name.lower(): entry for entry in list_visible_entries(root) if entry.is_dir()}
    if "imagestr" in directories:
        return _apply_dataset_json(root, _read_nnunet(root, directories))
    if "studies" in directories:
        return _read_mosmed(root, directories["studies"])
    ct_seg_images = directories.get("covid-19-ct-seg_20cases") or directories.get("ct_scans")
    if ct_seg_images and "infection_mask" in directories:
        return _read_covid19_ct_seg(root, ct_seg_images, directories)
    if {"images", "masks"} <= directories.keys():
        masks = _select_directories(directories, lesion="masks", lung="lungs", kinds="kinds")
        return _apply_dataset_json(root, pair_images_with_masks(root, directories["images"], masks))
    if (root / "labels" / "final").is_dir():
        return _read_monai_label(root)
    candidates = (path for name, path in directories.items() if ANNOTATION_DIRECTORY.fullmatch(name))
    if annotations := [path.name for path in candidates if list_images(path)]:
        raise UserError(
            f"{root} has annotations in {format_list(annotations)}, as in an export of CVAT, and not in a known layout."
            " Put the images in images/ and their masks in masks/. In CVAT's 'Segmentation mask' export, these are "
            "JPEGImages/ and SegmentationClass/."
        )
    if directories and directories.keys() <= SPLIT_ALIASES.keys():
        cases = [
            replace(case, name=f"{directory.name}/{case.name}", split=SPLIT_ALIASES[name])
            for name, directory in directories.items()
            for case in read_layout(directory, min_class_count=1)
        ]
        return _apply_dataset_json(root, cases)
    if len(directories) >= min_class_count and not directories.keys() & {"images", "masks"}:
        return [
            DatasetCase(path.relative_to(root).as_posix(), path, "", label=directory.name)
            for directory in directories.values()
            for path in list_images(directory)
        ]
    if cases := _read_covid_19_20(root):
        return cases
    raise UserError(
        f"{root} has no known dataset layout. It needs a manifest.csv, images/ and masks/, a directory for each class, "
        "or the layout of nnU-Net, the Medical Segmentation Decathlon, MONAI Label, MosMedData, COVID-19-20 or "
        "COVID-19-CT-Seg."
    )


def _select_directories(directories: Directories, **name_by_target: str) -> dict[str, Path]:
    return {target: directories[name] for target, name in name_by_target.items() if name in directories}


def _apply_dataset_json(root: Path, cases: list[DatasetCase]) -> list[DatasetCase]:
    """Gives `cases` the label map in `root`/dataset.json, if there is one."""
    label_map = read_dataset_json(root / "dataset.json")
    return cases if label_map == LabelMap() else [replace(case, label_map=label_map) for case in cases]


def _read_nnunet(root: Path, directories: Directories) -> list[DatasetCase]:
    """Reads nnU-Net's raw layout or the Decathlon's. `imagesTs` is the test split if it has labels."""
    splits = {"tr": "train", "ts": "test"} if {"imagests", "labelsts"} <= directories.keys() else {"tr": None}
    cases = []
    for suffix, split in splits.items():
        images, masks = directories[f"images{suffix}"], directories.get(f"labels{suffix}", root / "labelsTr")
        cases += [replace(case, split=split) for case in pair_images_with_masks(root, images, {"lesion": masks})]
    return cases


def _read_monai_label(root: Path) -> list[DatasetCase]:
    """Reads the submitted masks. `labels/original` holds unreviewed predictions, so those images are unlabelled."""
    paths = [path.relative_to(root) for path in list_images(root)]
    images = {(path.parent / get_stem(root / path)).as_posix(): path for path in paths if path.parts[0] != "labels"}
    masks = find_ground_truth_masks(images, root / "labels" / "final")
    return [
        DatasetCase(path.as_posix(), root / path, "", {"lesion": masks[name]} if name in masks else {})
        for name, path in images.items()
    ]


def _read_covid_19_20(root: Path) -> list[DatasetCase]:
    """Pairs NAME_ct with NAME_seg, if that exists. A suffix after the challenge's case number marks another scan."""
    volumes = {get_stem(path): path for path in list_visible_entries(root) if is_volume_file(path)}
    return [
        DatasetCase(
            name=path.name,
            image=path,
            patient=re.sub(r"^(volume-covid19-\w-\d+)_.*", r"\1", name),
            masks={"lesion": volumes[f"{name}_seg"]} if f"{name}_seg" in volumes else {},
        )
        for stem, path in volumes.items()
        if (name := stem.removesuffix("_ct")) != stem
    ]


def _read_mosmed(root: Path, studies: Path) -> list[DatasetCase]:
    """A study without a mask is unlabelled, not healthy. Grade CT-0 is normal, and the others are COVID-19."""
    images = {get_stem(path): path for path in list_images(studies)}
    masks = find_ground_truth_masks(images, root / "masks") if (root / "masks").is_dir() else {}
    return [
        DatasetCase(
            name=path.relative_to(root).as_posix(),
            image=path,
            patient=name,
            masks={"lesion": masks[name]} if name in masks else {},
            label="normal" if path.parent.name == "CT-0" else "covid",
        )
        for name, path in images.items()
    ]


def _read_covid19_ct_seg(root: Path, images: Path, directories: Directories) -> list[DatasetCase]:
    """Scans named `radiopaedia_<patient>_...` can share a patient. Kaggle's copy has longer image names."""

    def to_zenodo_name(name: str) -> str:
        return re.sub(r"_org_(covid-19-pneumonia-)?", "_", name).removesuffix("-dcm")

    masks = _select_directories(directories, lesion="infection_mask", lung="lung_mask")
    return [
        replace(case, patient=re.sub(r"^(radiopaedia_\d+)_.*", r"\1", to_zenodo_name(get_stem(case.image))))
        for case in pair_images_with_masks(root, images, masks, to_zenodo_name)
    ]
