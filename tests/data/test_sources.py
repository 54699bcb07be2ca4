import json

import numpy as np
import pytest

from covid_jax.data.sources import filter_annotated_cases, find_cases
from covid_jax.data.sources.manifest import read_manifest_rows
from covid_jax.data.splits.leakage import NO_PATIENT_IDS_WARNING
from covid_jax.data.targets import LESION
from covid_jax.errors import UserError
from tests.builders import make_noise_image, make_rectangle_mask, save_dicom_series, save_image, save_nifti

MANIFEST = "image,mask,patient,split\ni/a.png,m/a.png,Zoë,train\ni/b.png,m/b.png,007,test\n"


def save_noise_images(root, *names):
    for seed, name in enumerate(names):
        save_image(root / name, make_noise_image(seed))


def save_volumes(root, *names):
    for name in names:
        save_nifti(root / name, make_rectangle_mask()[..., None])


def find_pairs(root):
    return {(case.image.name, case.mask and case.mask.name, case.patient) for case in find_cases(str(root))}


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST.encode(),
        MANIFEST.encode("utf-8-sig"),
        MANIFEST.encode("cp1252"),
        MANIFEST.replace(",", "\t").encode("utf-16"),
        MANIFEST.replace(",", ";").replace("\n", "\r\n").encode(),
        MANIFEST.replace("\n", "\r").encode(),
        MANIFEST.replace("image,mask,patient,split", "Image, MASK ,Patient ID,Split")
        .replace("train", " Train ")
        .encode(),
        MANIFEST.replace("\n", ",,\n,,,\n\n").encode(),
        ("My scans\n\n" + MANIFEST.replace("/", "\\")).encode(),
        MANIFEST.replace("image,mask,patient,split", "image_path,Mask Path,subject_id,subset").encode(),
        MANIFEST.replace("image,mask,patient,split", "filename,label,MRN,used for").encode(),
        ("Images\n" + MANIFEST).encode(),
        ("sep=;\n" + MANIFEST.replace(",", ";")).encode(),
    ],
)
def test_manifest_encodings_delimiters_and_aliases_give_the_same_cases(content, tmp_path):
    save_noise_images(tmp_path, "i/a.png", "i/b.png", "m/a.png", "m/b.png", "images/ignored.png")
    (tmp_path / "Manifest.CSV").write_bytes(content)
    cases = find_cases(str(tmp_path))
    assert [case.image for case in cases] == [tmp_path / "i/a.png", tmp_path / "i/b.png"]
    assert [case.mask for case in cases] == [tmp_path / "m/a.png", tmp_path / "m/b.png"]
    assert [case.patient for case in cases] == ["Zoë", "007"]
    assert [case.split for case in cases] == ["train", "test"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("image,", "photo,", "no 'image' column"),
        ("m/b.png", "m/c.png", r"m/c\.png \(line 3\)"),
        ("test", "tset", "Line 3 .* 'tset'"),
        ("split\ni/a.png,m/a.png,Zoë,train\ni/b.png,m/b.png,007,test", "fold\ni/a.png,m/a.png,Zoë,0", "column 'fold'"),
        ("patient,split", "subject_id,participant", "subject_id, participant"),
        ("007", "", "Line 3 .* no patient"),
        ("007", "0,7", "Line 3 .* more cells"),
        ("i/b.png", "i/a.png", r"more than once.*a\.png"),
        ("split", "mask", "two columns named mask"),
    ],
)
def test_manifest_errors_name_their_cause(old, new, message, tmp_path):
    save_noise_images(tmp_path, "i/a.png", "i/b.png", "m/a.png", "m/b.png")
    (tmp_path / "manifest.csv").write_text(MANIFEST.replace(old, new), "utf-8")
    with pytest.raises(UserError, match=message):
        find_cases(str(tmp_path))


def test_images_pair_with_masks_by_name_and_subdirectories_are_patients(tmp_path):
    save_noise_images(
        tmp_path,
        "images/p/1.jpg",
        "images/p/10.jpg",
        "images/q/1.jpg",
        "masks/p/1_mask.png",
        "masks/p/10_mask.png",
        "masks/q/1.png",
    )
    assert find_pairs(tmp_path) == {
        ("1.jpg", "1_mask.png", "p"),
        ("10.jpg", "10_mask.png", "p"),
        ("1.jpg", "1.png", "q"),
    }
    assert filter_annotated_cases("mask", find_cases(str(tmp_path)))[1] == []


@pytest.mark.parametrize("extra", ["images/alone.png", "masks/alone.png", "masks/a_mask.png"])
def test_an_unpaired_file_is_an_error(extra, tmp_path):
    save_noise_images(tmp_path, "images/a.png", "masks/a.png", extra)
    with pytest.raises(UserError, match=extra if "alone" in extra else "second masks"):
        find_cases(str(tmp_path))


def test_volumes_and_series_are_patients_and_2d_images_warn_of_leakage(chest_phantom, tmp_path):
    save_volumes(tmp_path / "v", "images/a.nii.gz", "masks/a.nii", "masks/b.nii")
    save_dicom_series(tmp_path / "v/images/b", chest_phantom.hu[:2])
    assert find_pairs(tmp_path / "v") == {("a.nii.gz", "a.nii", "a"), ("b", "b.nii", "b")}
    save_noise_images(tmp_path / "p", "images/a.png", "masks/a.png")
    assert filter_annotated_cases("mask", find_cases(str(tmp_path / "p")))[1] == [NO_PATIENT_IDS_WARNING]


@pytest.mark.parametrize(
    ("suffix", "labels"),
    [
        ("_0000", {"background": 0, "lung": 1, "ground glass": 2, "consolidation": 3}),
        ("", {"0": "background", "1": "lung", "2": "GGO", "3": "infection"}),
    ],
)
def test_nnunet_and_decathlon_label_maps_come_from_dataset_json(suffix, labels, tmp_path):
    save_volumes(tmp_path, f"imagesTr/c_1{suffix}.nii.gz", "labelsTr/c_1.nii.gz", f"imagesTs/c_2{suffix}.nii.gz")
    (tmp_path / "imagesTr/._c_1.nii.gz").write_bytes(b"left by macOS")
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    (case,) = find_cases(str(tmp_path))
    assert case.mask.name == "c_1.nii.gz"
    assert case.label_map.lesion == (2, 3)


def test_mosmed_studies_without_a_mask_are_unlabelled_not_healthy(tmp_path):
    save_volumes(
        tmp_path,
        "studies/CT-0/study_0001.nii.gz",
        "studies/CT-1/study_0255.nii.gz",
        "studies/CT-2/study_0900.nii.gz",
        "masks/study_0255_mask.nii.gz",
    )
    cases = find_cases(str(tmp_path))
    assert [case.label for case in cases] == ["normal", "covid", "covid"]
    annotated, warnings = filter_annotated_cases("mask", cases)
    assert [case.patient for case in annotated] == ["study_0255"]
    assert "study_0900" in warnings[0]


def test_covid19_ct_seg_groups_scans_by_patient(tmp_path):
    names = [
        "coronacases_001",
        "radiopaedia_10_85902_1",
        "radiopaedia_10_85902_3",
        "radiopaedia_29_86490_1",
        "radiopaedia_29_86491_1",
    ]
    save_volumes(
        tmp_path,
        *(
            f"{directory}/{name}.nii.gz"
            for name in names
            for directory in ("COVID-19-CT-Seg_20cases", "Infection_Mask", "Lung_Mask")
        ),
    )
    cases = find_cases(str(tmp_path))
    assert [case.patient for case in cases] == ["coronacases_001", *["radiopaedia_10"] * 2, *["radiopaedia_29"] * 2]
    assert all(case.masks["lung"].parent.name == "Lung_Mask" for case in cases)


def test_one_directory_per_class(tmp_path):
    save_noise_images(tmp_path / "sars", "COVID/Covid (1).png", "COVID/Covid (2).png", "non-COVID/Non-Covid (1).png")
    cases, warnings = filter_annotated_cases("label", find_cases(str(tmp_path / "sars")))
    assert [case.label for case in cases] == ["COVID", "COVID", "non-COVID"]
    assert warnings == [NO_PATIENT_IDS_WARNING]
    save_noise_images(tmp_path / "nested", "covid/1/a.png", "covid/1/b.png", "covid/2/a.png", "other/1/a.png")
    cases, warnings = filter_annotated_cases("label", find_cases(str(tmp_path / "nested")))
    assert [case.patient for case in cases] == ["covid/1", "covid/1", "covid/2", "other/1"]
    assert warnings == []


def test_split_directories_keep_patient_ids(tmp_path):
    save_noise_images(
        tmp_path, *(f"{split}/{role}/p/{split}.png" for split in ("train", "test") for role in ("images", "masks"))
    )
    assert {(case.patient, case.split) for case in find_cases(str(tmp_path))} == {("p", "train"), ("p", "test")}


def test_sources_are_pooled(tmp_path):
    for name in "ab":
        save_volumes(tmp_path / name, f"images/{name}1.nii", f"masks/{name}1.nii")
    cases = find_cases(f"{tmp_path / 'a'}, {tmp_path / 'b'}")
    assert [case.source for case in cases] == ["a", "b"]
    assert [case.patient for case in cases] == ["a1", "b1"]


def test_phantom_volumes_read_back_with_their_masks(phantom_dataset):
    case = find_cases(str(phantom_dataset))[0]
    scan = case.read_scan()
    masks, assumed_values, _ = case.read_ground_truth(scan, [LESION])
    assert assumed_values == [1]
    assert np.median(scan.hu[masks["lesion"] == 1]) > -650


def test_paths_labels_and_ids_are_unicode_normalized(tmp_path):
    for seed, name in enumerate(("\u00e9.png", "a\u0301.png")):
        save_image(tmp_path / name, make_noise_image(seed))
    rows = "image,label,patient\ne\u0301.png,covid.,Jos\u00e9\n\u00e1.png,\uff43ovid,Jose\u0301\n"
    (tmp_path / "manifest.csv").write_text(rows, "utf-8")
    cases = find_cases(str(tmp_path))
    assert all(case.image.exists() for case in cases)
    assert [case.label for case in cases] == ["covid"] * 2
    assert [case.patient for case in cases] == ["Jos\u00e9"] * 2


def test_extra_cohort_columns_keep_their_spelling(tmp_path):
    (tmp_path / "list.csv").write_text("Image Path;Subject;Diagnosis;CRP mg/L\na.nii;007;flu\n")
    (row,) = read_manifest_rows(tmp_path / "list.csv")
    assert row.cells == {"image": "a.nii", "patient": "007", "Diagnosis": "flu", "CRP mg/L": ""}
    assert row.line == 2
    assert row.resolve_path("image") == tmp_path / "a.nii"
    assert row.resolve_path("lung") is None


def test_kaggles_copy_of_covid19_ct_seg(tmp_path):
    save_volumes(
        tmp_path / "ct_scans", "coronacases_org_001.nii", "radiopaedia_org_covid-19-pneumonia-7_85703_0-dcm.nii"
    )
    for directory in ("infection_mask", "lung_mask", "lung_and_infection_mask"):
        save_volumes(tmp_path / directory, "coronacases_001.nii", "radiopaedia_7_85703_0.nii")
    cases = find_cases(str(tmp_path))
    assert [case.patient for case in cases] == ["coronacases_001", "radiopaedia_7"]
    assert [case.mask.name for case in cases] == ["coronacases_001.nii", "radiopaedia_7_85703_0.nii"]


@pytest.mark.parametrize(
    ("names", "patients"),
    [
        (["training/covid/a.nii", "training/covid/b.nii", "training/x/c.nii"], ["covid/a", "covid/b", "x/c"]),
        (
            ["validation/covid/p/1.nii", "validation/covid/p/2.nii", "validation/x/q/1.nii"],
            ["covid/p", "covid/p", "x/q"],
        ),
    ],
)
def test_a_split_directory_is_not_a_patient(names, patients, tmp_path):
    save_volumes(tmp_path, *names)
    assert [case.patient for case in find_cases(str(tmp_path))] == patients


@pytest.mark.parametrize(
    ("rows", "patients"),
    [
        ("image\np/ct.nii\nq/ct.nii", ["p", "q"]),
        ("image\nbefore/p.nii\nbefore/q.nii\nafter/p.nii", ["p", "q", "p"]),
        ("image,label\nscans/a.nii,covid\nscans/b.nii,covid", ["covid/a", "covid/b"]),
        ("image,case_id\na.nii,7\nb.nii,7\nc.nii,8", ["7", "7", "8"]),
        ("image,patient\na.nii,001\nb.nii,1\nc.nii,1.0\nd.nii,1.5\ne.nii,10", ["001", "001", "001", "1.5", "10"]),
        ("image,patient\na.nii,120000\nb.nii,1.20000E+05", ["120000", "120000"]),
        ("image,patient\na.nii,anonymous\nb.nii,anonymous\nc.nii,anonymous", ["a", "b", "c"]),
    ],
)
def test_patient_ids_are_inferred_and_merged(rows, patients, tmp_path):
    save_volumes(tmp_path, *(row.split(",")[0] for row in rows.splitlines()[1:]))
    (tmp_path / "manifest.csv").write_text(rows)
    assert [case.patient for case in find_cases(str(tmp_path))] == patients


@pytest.mark.parametrize(
    ("ids", "patients"), [("PQPR", "abad"), ("QQQQ", "abcd"), (["Anonymous", "Anonymous", "7", "007"], "abcc")]
)
def test_series_with_one_patient_id_are_one_patient_unless_all_have_it(ids, patients, chest_phantom, tmp_path):
    for name, patient in zip("abcd", ids, strict=True):
        save_dicom_series(tmp_path / "images" / name, chest_phantom.hu[:1, :8, :8], PatientID=patient)
        save_volumes(tmp_path, f"masks/{name}.nii")
    assert "".join(case.patient for case in find_cases(str(tmp_path))) == patients
