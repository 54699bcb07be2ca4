"""Masks from other tools, through `measure`, `predict` and `evaluate`: names first, and numbers as a fallback."""

import json
from collections import defaultdict

import nibabel
import numpy as np
import pydicom
import pytest

from tests.builders import run_cli, save_dicom_seg, save_dicom_series, save_itk
from tests.chests import SPACING, derive_masks, edit_mask, make_chest, read_summary_table

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes")
HU, VOXEL_ML = make_chest(), np.prod(SPACING) / 1000
LESION, LUNG, KINDS = (derive_masks(HU)[name] for name in ("lesion", "lung", "kinds"))
Z, Y, X = np.indices(HU.shape)
LOBES = (LUNG * np.where(X >= 30, np.where(Z < 12, 1, 2), np.select([Z < 5, Z < 8], [3, 4], 5))).astype(np.uint8)
LOBE_NAMES = ["left_upper", "left_lower", "right_upper", "right_middle", "right_lower"]
LOBE_SPELLINGS = [
    [
        f"{part} lung"
        for part in (
            "superior lobe of left",
            "inferior lobe of left",
            "superior lobe of right",
            "middle lobe of right",
            "inferior lobe of right",
        )
    ],
    [f"lung_{name.split('_')[1]}_lobe_{name.split('_')[0]}" for name in LOBE_NAMES],
    ["LUL", "LLL", "RUL", "RML", "RLL"],
]
HEART, EFFUSION = ((abs(X - 29.5) < 2) & (abs(Y - y) < 4) & (abs(Z - 10) < 4) for y in (20, 36))
AFFINE = np.array([[0, 0, -6, 0], [0, -6, 0, 0], [-15, 0, 0, 0], [0, 0, 0, 1.0]])  # of `save_dicom_series`


def compute_ml(mask):
    return np.count_nonzero(mask) * VOXEL_ML


LOBE_VOLUMES = {f"{name}_lung_ml": compute_ml(label == LOBES) for label, name in enumerate(LOBE_NAMES, start=1)}


def save_labels(path, labels, names=None):
    """`names` by value are stored in a header extension, as TotalSegmentator does."""
    image = nibabel.Nifti1Image(labels.astype(np.uint8), AFFINE)
    if names:
        table = "".join(f'<Label Key="{key}" Alpha="1"><![CDATA[{name}]]></Label>\n' for key, name in names.items())
        xml = f'<?xml version="1.0"?> <CaretExtension><LabelTable>{table}</LabelTable></CaretExtension>\n  '
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, xml.encode()))
    path.parent.mkdir(exist_ok=True)
    nibabel.save(image, path)
    return path


def save_slicer_file(path, segments, values=None, layer_indices=None, **fields):
    values, layer_indices = values or range(1, len(segments) + 1), layer_indices or [0] * len(segments)
    layers = np.zeros((*HU.shape, max(layer_indices) + 1), np.uint8)
    for index, ((name, mask), value, layer) in enumerate(zip(segments.items(), values, layer_indices, strict=True)):
        layers[..., layer][mask > 0] = value
        fields |= {f"Segment{index}_Name": name, f"Segment{index}_LabelValue": value, f"Segment{index}_Layer": layer}
    return save_itk(path, layers if layers.shape[-1] > 1 else layers[..., 0], SPACING, **fields)


def create_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return item


def save_rtstruct(path, polygons_by_name):
    """Each polygon is (slice index, [(row, column), ...])."""
    rois = [create_item(ROINumber=10 * index, ROIName=name) for index, name in enumerate(polygons_by_name)]
    contours = [
        create_item(
            ReferencedROINumber=10 * index,
            ContourSequence=[
                create_item(
                    ContourGeometricType="CLOSED_PLANAR",
                    ContourData=[float(mm) for row, column in points for mm in (6 * column, 6 * row, -15 * z)],
                )
                for z, points in polygons
            ],
        )
        for index, polygons in enumerate(polygons_by_name.values())
    ]
    dataset = create_item(SOPClassUID=pydicom.uid.RTStructureSetStorage, SOPInstanceUID=pydicom.uid.generate_uid())
    dataset.StructureSetROISequence, dataset.ROIContourSequence = rois, contours
    dataset.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return path


def trace_runs(mask):
    """Returns one polygon per slice: a rectangle around each horizontal run of `mask`, joined through (0, 0)."""
    polygons = defaultdict(list)
    for (z, y, x0), (_, _, x1) in np.argwhere(np.diff(mask > 0, prepend=False, append=False)).reshape(-1, 2, 3):
        corners = np.array([(y, x0), (y, x1), (y + 1, x1), (y + 1, x0), (y, x0)]) - 0.5
        polygons[z] += [*corners, (0, 0)]
    return polygons.items()


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return save_dicom_series(tmp_path_factory.mktemp("scan") / "series", HU, SPACING)


@pytest.fixture
def measure(series, tmp_path):
    """Returns a function that runs `measure` with the given flags, and returns the row."""

    def run_measure(**flags):
        flags = {"lesion": save_labels(tmp_path / "lesion.nii", LESION), "out": tmp_path / "out"} | flags
        run_cli("measure", series[0].parent, *(f"--{name}={value}" for name, value in flags.items()))
        return read_summary_table(flags["out"])["series"]

    return run_measure


def assert_measured(row, expected):
    assert row["error"] == ""
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    "file_format", ["nifti", "nrrd", "layered", "layered_again", "seg", "directory", "dataset_json", "rtstruct"]
)
def test_order_numbering_and_layering_of_named_segments_do_not_matter(file_format, measure, series, tmp_path):
    rng = np.random.default_rng(list(file_format.encode()))
    is_flat = file_format in {"nifti", "nrrd", "dataset_json"}
    spelling = LOBE_SPELLINGS[rng.integers(len(LOBE_SPELLINGS))]
    # Where the format allows overlap, the lobes may include the lesion or not.
    lobes = LOBES * (LESION == 0) if is_flat or rng.integers(2) else LOBES
    segments = {name: lobes == label for label, name in enumerate(spelling, start=1)}
    segments |= {"GGO": KINDS == 1, "Consolidation": KINDS == 2, "heart": HEART, "pleural effusion": EFFUSION}
    segments = {name: segments[name] for name in rng.permutation(list(segments)).tolist()}
    values = (1 + rng.permutation(60)[: len(segments)]).tolist()
    labels = sum(value * mask for value, mask in zip(values, segments.values(), strict=True))
    if file_format == "nifti":
        path = save_labels(tmp_path / "all.nii.gz", labels, dict(zip(values, segments, strict=True)))
    elif file_format == "dataset_json":
        path = save_labels(tmp_path / "labelsTr/all.nii", labels)
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": dict(zip(segments, values, strict=True))}))
    elif file_format == "nrrd":
        path = save_slicer_file(tmp_path / "all.seg.nrrd", segments, values)
    elif file_format.startswith("layered"):
        values, layers = rng.integers(1, 3, len(segments)).tolist(), rng.permutation(len(segments)).tolist()
        path = save_slicer_file(tmp_path / "all.seg.nrrd", segments, values, layers)
    elif file_format == "seg":
        path = save_dicom_seg(tmp_path / "all.dcm", series, segments)
    elif file_format == "rtstruct":
        path = save_rtstruct(tmp_path / "all.dcm", {name: trace_runs(mask) for name, mask in segments.items()})
    else:
        path, *_ = [save_labels(tmp_path / f"all/{name}.nii", mask).parent for name, mask in segments.items()]
    expected = {
        "lesion_ml": compute_ml(LESION),
        "consolidation_ml": compute_ml(KINDS == 2),
        "lung_ml": compute_ml(LUNG),
    }
    # Each lesion lies within one lobe, so the nearest lobe is the true one.
    expected |= LOBE_VOLUMES | {"left_lung_ml": compute_ml(LUNG[X >= 30])}
    assert_measured(measure(lesion=path, lung=path, lobes=path, kinds=path), expected)


def test_lungs_are_the_lobes_of_an_unnamed_multi_organ_file(measure, tmp_path):
    path = save_labels(tmp_path / "organs.nii", np.where(LOBES, LOBES + 9, 0) + 51 * HEART + 5 * EFFUSION)
    assert_measured(measure(lung=path), {"lung_ml": compute_ml(LUNG)})


def test_unnamed_organs_without_a_known_numbering_are_refused(measure, tmp_path):
    path = save_labels(tmp_path / "organs.nii", LUNG * np.where(X < 30, 1, 2) + 3 * HEART)
    assert "labels that are not lung" in measure(lung=path)["error"]


@pytest.mark.parametrize(("flag", "name"), [("lung", "Lunge links"), ("lobes", "upper lobe"), ("lesion", "lung rest")])
def test_lung_name_that_is_not_understood_is_an_error(flag, name, measure, tmp_path):
    path = save_slicer_file(tmp_path / "m.seg.nrrd", {name: LOBES == 1, "RUL": LOBES == 3})
    assert f"1 '{name}'" in measure(**{flag: path})["error"]


def test_named_sides_are_kept_where_the_position_would_differ(measure, tmp_path):
    path = save_slicer_file(tmp_path / "m.seg.nrrd", {"Lung_R": LUNG * (X < 36), "Lung_L": LUNG * (X >= 36)})
    assert_measured(measure(lung=path), {"left_lung_ml": compute_ml(LUNG[X >= 36])})


@pytest.mark.parametrize("flag", ["lesion", "kinds"])
def test_single_kind_is_read_as_named(flag, measure, tmp_path):
    path = save_slicer_file(tmp_path / "m.seg.nrrd", {"Consolidation": LESION})
    assert_measured(measure(**{flag: path}), {"consolidation_ml": compute_ml(LESION), "ground_glass_ml": 0})


def test_effusion_is_neither_lung_nor_lesion(measure, tmp_path):
    effusion = LUNG * (Y > 32)
    segments = {"Lungs": LUNG, "Lesion": LESION, "Pleural effusion": effusion}
    path = save_slicer_file(tmp_path / "m.seg.nrrd", segments, [1, 1, 1], [0, 1, 2])
    expected = {"lung_ml": compute_ml(effusion < LUNG), "lesion_ml": compute_ml(effusion < LESION)}
    assert_measured(measure(lesion=path, lung=path), expected)


def test_terminology_codes_name_the_segments(measure, series, tmp_path):
    path = save_dicom_seg(tmp_path / "m.dcm", series, {f"Segment {label}": label == LOBES for label in (5, 2, 4, 1, 3)})
    dataset, upper, lower = pydicom.dcmread(path), "45653009", "90572001"
    types, sides = (lower, lower, "72481006", upper, upper), ("24028007", "7771000") * 2 + ("24028007",)
    for segment, type_value, side_value in zip(dataset.SegmentSequence, types, sides, strict=True):
        modifiers = [create_item(CodeValue=side_value, CodeMeaning="Seite")]
        segment.SegmentedPropertyTypeCodeSequence = [
            create_item(CodeValue=type_value, CodeMeaning="Lappen", SegmentedPropertyTypeModifierCodeSequence=modifiers)
        ]
    dataset.save_as(path)
    tags = "TerminologyEntry:General~SCT^49755003^Altered~SCT^52988006^Lesion~^^~Anatomic codes~^^~^^|"
    lesion = save_slicer_file(tmp_path / "m.seg.nrrd", {"heart": HEART, "Segment_2": LESION}, Segment1_Tags=tags)
    assert_measured(measure(lobes=path), LOBE_VOLUMES)
    assert_measured(measure(lesion=lesion, out=tmp_path / "other"), {"lesion_ml": compute_ml(LESION)})


def test_lesion_values_are_the_label_values_of_a_layered_file(measure, tmp_path):
    segments = {"Herd": LESION, "Lunge": LUNG}
    path = save_slicer_file(tmp_path / "m.seg.nrrd", segments, [2, 1], [0, 1])
    assert_measured(measure(lesion=path, lesion_values=2), {"lesion_ml": compute_ml(LESION)})
    path = save_slicer_file(tmp_path / "shared.seg.nrrd", segments, [1, 1], [0, 1])
    assert "share a label value" in measure(lesion=path, lesion_values=1, out=tmp_path / "other")["error"]


def test_unused_segment_is_ignored(measure, tmp_path):
    path = save_slicer_file(tmp_path / "m.seg.nrrd", {"Segment_1": LESION, "Segment_2": 0 * LESION})
    assert_measured(measure(lesion=path), {"lesion_ml": compute_ml(LESION)})


def test_stray_voxels_are_ignored(measure, tmp_path):
    stray = (Z == 3) & (Y == 20) & (abs(X - 29.5) < 2)
    paths = {
        name: save_labels(tmp_path / f"{name}_stray.nii", labels + 7 * stray)
        for name, labels in [("lesion", LESION), ("lobes", LOBES), ("kinds", KINDS)]
    }
    assert_measured(measure(**paths), LOBE_VOLUMES | {"lesion_ml": compute_ml(LESION)})


def test_cropped_label_map_is_read(measure, tmp_path):
    image = nibabel.load(save_labels(tmp_path / "whole.nii", LESION))
    nibabel.save(image.slicer[4:17, 15:40, 3:50], tmp_path / "cropped.nii")
    assert_measured(measure(lesion=tmp_path / "cropped.nii"), {"lesion_ml": compute_ml(LESION)})


def test_rtstruct_contour_within_another_is_a_hole(measure, tmp_path):
    outer, inner = ([(a, a), (a, b), (b, b), (b, a)] for a, b in [(14.5, 22.5), (16.5, 19.5)])
    path = save_rtstruct(tmp_path / "m.dcm", {"Lesion": [(9, outer), (9, inner)]})
    assert_measured(measure(lesion=path), {"lesion_ml": (8 * 8 - 3 * 3) * VOXEL_ML})
    path = save_rtstruct(tmp_path / "between.dcm", {"Lesion": [(9.5, outer)]})
    assert "lies on no slice" in measure(lesion=path, out=tmp_path / "other")["error"]


@pytest.mark.parametrize("column", ["lung", "lobes"])
def test_external_masks_keep_the_lesion_and_a_correction_clips_it(column, tmp_path):
    nibabel.save(nibabel.Nifti1Image(HU, AFFINE), tmp_path / "a.nii")
    save_labels(tmp_path / "given.nii", LOBES * (LESION == 0))
    (tmp_path / "list.csv").write_text(f"image,{column}\na.nii,given.nii\n")
    arguments = "predict", tmp_path / "list.csv", f"--out={tmp_path / 'out'}"
    run_cli(*arguments)
    expected = {"lesion_ml": compute_ml(LESION), "lung_ml": compute_ml(LUNG)} | (
        LOBE_VOLUMES if column == "lobes" else {}
    )
    assert_measured(read_summary_table(tmp_path / "out")["a"], expected)
    edit_mask(tmp_path / "out/a/lung.nii.gz", lambda lung: np.putmask(lung, KINDS == 2, 0))
    for flags in ([], ["--redo"]):
        run_cli(*arguments, *flags)
        assert_measured(read_summary_table(tmp_path / "out")["a"], {"lesion_ml": compute_ml(KINDS == 1)})


def test_training_reads_the_same_names(tmp_path):
    from covid_jax.data.sources import find_cases
    from covid_jax.data.targets import BUILT_IN_TARGETS

    save_itk(tmp_path / "a.nrrd", HU, SPACING)
    segments = {"heart": HEART, "Consolidation": KINDS == 2, "ground glass": KINDS == 1}
    segments |= {name: label == LOBES for label, name in enumerate(LOBE_SPELLINGS[0], start=1)}
    save_slicer_file(tmp_path / "a.seg.nrrd", segments, layer_indices=[0] * 3 + [1] * 5)
    (tmp_path / "manifest.csv").write_text("image,mask,lung,patient\na.nrrd,a.seg.nrrd,a.seg.nrrd,p\n")
    (case,) = find_cases(str(tmp_path))
    masks = case.read_ground_truth(case.read_scan(), list(BUILT_IN_TARGETS.values())).masks
    for name, expected in {"lesion": LESION, "lung": LUNG, "kinds": KINDS}.items():
        np.testing.assert_array_equal(masks[name], expected)
