from contextlib import nullcontext

import cv2
import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from covid_jax.ct.io import nifti
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.label_map import LabelMap
from covid_jax.ct.label_names import classify_name
from covid_jax.ct.lung_labels import extract_lung
from covid_jax.ct.masks import read_mask
from covid_jax.ct.output_segments import OUTPUT_SEGMENTS
from covid_jax.ct.scan import ImageStack
from covid_jax.errors import UserError
from tests.builders import (
    compute_reference_dice,
    make_noise_image,
    make_rectangle_mask,
    save_dicom_seg,
    save_dicom_series,
    save_image,
    save_itk,
    save_nifti,
)

IMAGE_STACK = ImageStack([np.zeros((96, 96), np.int16)])


def make_discs(seed, count=3):
    """Returns `count` disjoint discs with the labels 1 to `count`."""
    rng, labels = np.random.default_rng(seed), np.zeros((96, 96), np.uint8)
    for label, cell in enumerate(rng.permutation(9)[:count], start=1):
        cv2.circle(labels, (16 + 32 * int(cell % 3), 16 + 32 * int(cell // 3)), int(rng.integers(8, 13)), label, -1)
    return labels


def make_two_level_mask():
    image = np.zeros((96, 96), np.uint8)
    image[10:60, 10:80], image[75:83, 40:48] = 255, 85
    return image


def blur(image):
    return cv2.GaussianBlur(image, (5, 5), 0)


def colourize(mask, *rgb):
    return mask[..., None] * np.uint8(rgb)


ENCODINGS = {
    "ones.png": lambda mask: mask,
    "any.png": lambda mask: mask * 37,
    "bits.png": lambda mask: mask > 0,
    "deep.png": lambda mask: mask * np.uint16(65535),
    "thousand.png": lambda mask: mask * np.uint16(1000),
    "rgb.png": lambda mask: colourize(mask, 255, 255, 255),
    "red.png": lambda mask: colourize(mask, 128, 0, 0),
    "channel.png": lambda mask: colourize(mask, 0, 0, 1),
    "alpha.png": lambda mask: np.dstack([np.full_like(mask, 255)] * 3 + [mask * 255]),
    "black alpha.png": lambda mask: colourize(mask, 0, 0, 0, 1),
    "overlay.png": lambda mask: np.where(mask[..., None], np.uint8([255, 0, 0, 90]), np.uint8([255, 255, 255, 0])),
    "float.tif": lambda mask: mask * np.float32(10.92),
    "faint.tif": lambda mask: mask / np.float32(255),
    "probability.tif": lambda mask: 0.01 + 0.98 * blur(mask.astype(np.float32)),
    "soft.png": lambda mask: blur(mask * 255),
    "soft dim.png": lambda mask: blur(mask * 100),
    "soft green.png": lambda mask: blur(colourize(mask, 0, 200, 0)),
    "soft alpha.png": lambda mask: blur(colourize(mask, 0, 0, 0, 255)),
    "gray.jpg": lambda mask: mask * 255,
    "dim.jpg": lambda mask: mask * 76,
    "red.jpg": lambda mask: colourize(mask, 255, 0, 0),
    "blue.jpg": lambda mask: colourize(mask, 0, 0, 255),
    "yellow.jpg": lambda mask: colourize(mask, 255, 255, 0),
}


@pytest.mark.parametrize("name", ENCODINGS)
@settings(max_examples=5)
@given(st.integers(0, 999))
def test_single_label_decodes_identically_in_every_encoding(tmp_path_factory, name, seed):
    mask, path = (make_discs(seed) > 0).astype(np.uint8), tmp_path_factory.getbasetemp() / name
    assert (
        compute_reference_dice(
            read_mask(save_image(path, ENCODINGS[name](mask)), IMAGE_STACK).extract_lesion()[0], mask
        )
        > 0.97
    )
    if name != "probability.tif":
        assert not read_mask(save_image(path, ENCODINGS[name](0 * mask)), IMAGE_STACK).extract_lesion().any()


@settings(max_examples=150)
@given(
    st.integers(0, 999),
    st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 64, 127, 200, 255])] * 3).filter(any), min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["m.png", "m.jpg"]),
)
def test_foreground_decodes_to_same_lesion_or_raises(tmp_path_factory, seed, colours, grayscale, soft, name):
    labels = make_discs(seed, len(colours))
    image = np.uint8([(0, 0, 0), *colours])[labels]
    image = image.max(axis=-1) if grayscale else image
    if (soft or name == "m.jpg") and min(map(max, colours)) < 64:
        return  # saving it erases the label
    path = save_image(tmp_path_factory.getbasetemp() / name, blur(image) if soft else image)
    try:
        lesion = read_mask(path, IMAGE_STACK).extract_lesion()
    except UserError:
        assert len(set(colours)) > 1
    else:
        assert compute_reference_dice(lesion[0], labels) > 0.93


@pytest.mark.parametrize("step", [1, 25, 300])
def test_several_labels_require_lesion_values(step, tmp_path):
    labels = make_discs(0, 9).astype(np.uint16) * step
    mask = read_mask(save_image(tmp_path / "m.png", labels), IMAGE_STACK)
    with pytest.raises(UserError, match="lesion_values"):
        mask.extract_lesion()
    np.testing.assert_array_equal(mask.extract_lesion(f"{2 * step}-{9 * step}")[0], labels > step)


def test_palette_image_decodes_to_its_indices(tmp_path):
    image = Image.fromarray(labels := make_discs(0, 9))
    image.putpalette([0, 0, 0, *make_noise_image(0).ravel()[:27].tolist()])
    image.save(tmp_path / "m.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "m.png", IMAGE_STACK).labels[0], labels)


@pytest.mark.parametrize(
    ("name", "values", "lesion_values", "message"),
    [
        ("m.jpg", (make_discs(0) > 0) * np.uint8(1), None, "JPEG does not preserve"),
        ("m.jpg", (make_discs(0) > 0) * np.uint8(127), "255", "not among the lesion labels"),
        ("m.png", (make_discs(0) > 0) * np.uint8(255), "1,2", "contains only 255"),
        ("m.png", (make_discs(0) == 0) * np.uint8(255), None, "inverted"),
        ("m.png", blur(np.uint8([0, 170, 255, 255])[make_discs(0)]), "255", "several labels with soft edges"),
        ("m.png", blur(make_two_level_mask()), None, "several labels with soft edges"),
        ("m.jpg", np.uint8([[0, 0, 0], [255, 0, 0], [255, 0, 0], [0, 255, 0]])[make_discs(0)], None, "several labels"),
        ("m.tif", np.float32([0, 0.5, 1, 1])[make_discs(0)], None, "values 0, 0.5, 1"),
        ("m.png", make_noise_image(0, (96, 96)), None, "looks like an image"),
        ("m.png", make_noise_image(0, (96, 96)) * make_discs(0, 1), None, "looks like an image"),
    ],
)
def test_ambiguous_mask_is_rejected(name, values, lesion_values, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_mask(save_image(tmp_path / name, values), IMAGE_STACK).extract_lesion(lesion_values)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        *((name, "lesion") for name in ("COVID-19 lesions", "infected_lung", "Infection", "GGO and consolidation")),
        *((name, "ground_glass") for name in ("GGO", "ground-glass opacities", "GroundGlass")),
        *((name, "lung") for name in ("Left lung", "lung_upper_lobe_right", "healthy lung tissue")),
        *(
            (name, "unrecognized")
            for name in ("non-infected lung", "foreground", "crazy paving", "noninfected", "no lesion")
        ),
        *((name, "unrecognized") for name in ("lung and infection", "lung without lesion", "Segment_1", "肺炎 lung")),
        ("Consolidations", "consolidation"),
        *((name, "effusion") for name in ("pleural effusion", "Effusion", "left_pleural_fluid")),
        *((name, "other") for name in ("pericardial_effusion", "lung_vessels", "rib_left_4", "Left lobe of liver")),
        ("ignore", "ignored"),
    ],
)
def test_label_name_is_recognized_only_if_all_words_are_known(name, field):
    label_map = LabelMap.from_names([(name, [1])])
    assert getattr(label_map, field)
    assert bool(label_map.lesion) == (field in {"lesion", "ground_glass", "consolidation"})


@pytest.mark.parametrize("scale", [1.0, 0.9999, 0.8, 0.3, 10.92, 255.0])
def test_float_mask_decodes_to_same_lesion(scale, chest_phantom, tmp_path):
    scan = read_scan(save_nifti(tmp_path / "image.nii", chest_phantom.hu, chest_phantom.grid.affine))
    rounded = chest_phantom.grid.affine + np.pad(np.full((3, 4), 1e-4), ((0, 1), (0, 0)))
    mask = read_mask(save_nifti(tmp_path / "m.nii", chest_phantom.lesion * scale, rounded), scan)
    np.testing.assert_array_equal(mask.extract_lesion(), chest_phantom.lesion)


def test_mask_on_another_grid_or_image_as_mask_is_rejected(chest_phantom, tmp_path):
    scan = read_scan(save_nifti(tmp_path / "image.nii", chest_phantom.hu, chest_phantom.grid.affine))
    with pytest.raises(UserError, match=r"image\.nii looks like an image"):
        read_mask(tmp_path / "image.nii", scan)
    with pytest.raises(UserError, match=r"m\.nii is 6 x 64 x 128 but its image is 6 x 128 x 128"):
        read_mask(save_nifti(tmp_path / "m.nii", chest_phantom.lung[:, ::2], chest_phantom.grid.affine), scan)
    with pytest.raises(UserError, match=r"m\.nii is on another grid.*-100\.0.*-50\.0"):
        read_mask(
            save_nifti(tmp_path / "m.nii", chest_phantom.lung, chest_phantom.grid.affine @ np.diag([2, 1, 1, 1])), scan
        )


def test_cropped_slicer_file_with_overlapping_segments_is_aligned(chest_phantom, tmp_path):
    scan = read_scan(save_itk(tmp_path / "image.nrrd", chest_phantom.hu))
    kinds = (chest_phantom.lesion * (1 + (np.arange(128) < 64))).astype(np.uint8)
    layers = np.stack([chest_phantom.lung > 0, kinds], axis=-1)
    segments = [("Lungs", 0, 1), ("Ground glass", 1, 1), ("Consolidation", 1, 2)]
    fields = {
        f"Segment{number}_{key}": value
        for number, segment in enumerate(segments)
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True)
    }
    layers[0] = 0
    mask = read_mask(save_itk(tmp_path / "m.seg.nrrd", layers[1:, 20:110, 9:], corner=(1, 20, 9), **fields), scan)
    np.testing.assert_array_equal(mask.extract_kinds(), layers[..., 1])
    np.testing.assert_array_equal(mask.extract_lesion(), layers[..., 1] > 0)
    np.testing.assert_array_equal(np.minimum(extract_lung(mask), 1), layers[..., 0])
    for geometry in ({"corner": (4, 0, 0)}, {"corner": (0, 0, 60)}, {"spacing": (10, 2, 3)}, {"spacing": (5, 1, 1.5)}):
        with pytest.raises(UserError, match="another grid"):
            read_mask(save_itk(tmp_path / "m.seg.nrrd", layers[1:4], **fields, **geometry), scan)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("segmentation_type", "flip"), [("BINARY", (1, 1)), ("FRACTIONAL", (-1, 1)), ("LABELMAP", (-1, -1))]
)
def test_dicom_seg_without_empty_frames_is_aligned(segmentation_type, flip, chest_phantom, tmp_path):
    series = save_dicom_series(tmp_path / "series", chest_phantom.hu, flip=flip)
    lesion = np.stack([make_rectangle_mask((128, 128), index in (0, 1, 4)) for index in range(6)])
    lesion[4, 50:70, 30:40] = 1
    segments = {
        "Lung": (chest_phantom.lung > 0) > (lesion if segmentation_type == "LABELMAP" else 0),
        "COVID-19 lesion": lesion,
    }
    for selected in (segments, {"Segment 1": lesion}):
        stored = {name: mask[:, :: flip[1], :: flip[0]] for name, mask in selected.items()}
        mask = read_mask(
            save_dicom_seg(tmp_path / "seg.dcm", series, stored, segmentation_type), read_scan(tmp_path / "series")
        )
        np.testing.assert_array_equal(mask.extract_lesion(), lesion)
    with pytest.raises(UserError, match="2 'crazy paving'"):
        unrecognized_path = save_dicom_seg(
            tmp_path / "seg.dcm", series, {"Lesion": lesion, "crazy paving": chest_phantom.lung > 0}
        )
        read_mask(unrecognized_path, read_scan(tmp_path / "series")).extract_lesion()


def test_mask_directory_is_matched_to_image_directory(tmp_path):
    for name, shape in (("a", (32, 32)), ("b", (40, 48))):
        save_image(tmp_path / f"in/{name}.jpg", make_noise_image(0, shape))
        save_image(tmp_path / f"masks/{name}_mask.png", make_rectangle_mask(shape))
    lesion = read_mask(tmp_path / "masks", read_scan(tmp_path / "in")).extract_lesion()
    assert [(image.shape, image.sum()) for image in lesion] == [((32, 32), 168), ((40, 48), 168)]


@pytest.mark.parametrize(
    ("name", "is_lesion"), [("foreground", True), ("病灶", True), ("non-infected lung", False), ("lungs", False)]
)
def test_single_label_is_lesion_unless_its_name_excludes_it(name, is_lesion, tmp_path):
    mask = read_mask(save_image(tmp_path / "m.png", make_discs(0, 1)), IMAGE_STACK)
    with nullcontext() if is_lesion else pytest.raises(UserError, match="lesion_values"):
        np.testing.assert_array_equal(mask.extract_lesion(LabelMap.from_names([(name, [1])]))[0], make_discs(0, 1))


@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
@pytest.mark.parametrize("is_cropped", [False, True])
@pytest.mark.parametrize("geometry", ["plain", "tilted", "uneven", "tilted and uneven", "two affines"])
def test_own_mask_is_aligned_after_itk_crops_and_saves_it(geometry, is_cropped, suffix, chest_phantom, tmp_path):
    import SimpleITK

    if geometry == "two affines":
        image = nibabel.Nifti1Image(chest_phantom.hu, chest_phantom.grid.affine)
        image.set_qform(nibabel.affines.from_matvec(np.eye(3), [40, -7, 13]) @ image.affine, "scanner")
        image.set_sform(chest_phantom.grid.affine, "aligned")
        nibabel.save(image, path := tmp_path / "scan.nii")
    else:
        heights = [0, -5, -10, -15, -21, -27] if "uneven" in geometry else None
        save_dicom_series(
            path := tmp_path / "scan", chest_phantom.hu, tilt=1.5 * ("tilted" in geometry), heights=heights
        )
    scan, expected = read_scan(path), np.zeros(chest_phantom.hu.shape, np.uint8)
    expected[2, 40:60, 30:50] = expected[3, 45:70, 35:45] = 1
    nifti.write_volume(tmp_path / "written.nii.gz", expected, scan.grid)
    image = SimpleITK.ReadImage(tmp_path / "written.nii.gz")
    indices = np.argwhere(SimpleITK.GetArrayViewFromImage(image).T)
    extent = tuple(map(slice, indices.min(0).tolist(), (indices.max(0) + 1).tolist()))
    SimpleITK.WriteImage(image[extent] if is_cropped else image, tmp_path / f"saved{suffix}")
    np.testing.assert_array_equal(read_mask(tmp_path / f"saved{suffix}", scan).labels, expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            (name, "left_upper")
            for name in ("superior lobe of left lung", "lung_upper_lobe_left", "LUL", "LeftUpperLobe")
        ),
        *((name, "right_middle") for name in ("Middle lobe", "RML", "middle lobe of right lung")),
        *((name, "right_lung") for name in ("Lung_R", "LungR", "rt lung", "RIGHTLUNG", "right upper and lower lobes")),
        *((name, "lung") for name in ("Lungs-Total", "left and right lung", "upper lobe")),
        *((name, None) for name in ("left middle lobe", "Lungs-GTV", "lung and airways", "lung nodule")),
        *(
            (segment.name, segment.name.lower().removesuffix(" lobe").replace(" ", "_"))
            for segment in OUTPUT_SEGMENTS[6:]
        ),
    ],
)
def test_lung_name_determines_side_and_lobe(name, expected):
    assert classify_name(name) == expected
