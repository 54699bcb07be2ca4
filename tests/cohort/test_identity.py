"""Whose scan a row describes, and what a results directory discloses about that."""

import json
import os
import re
import shutil

import pytest

from covid_jax.data.sources import find_cases
from tests.builders import read_csv, run_cli, save_dicom_series
from tests.chests import SPACING, derive_masks, edit_mask, make_chest, run_predict, save_axial_nifti, save_chest

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes", "tmp_working_directory")


def predict_manifest(text, *flags):
    with open("list.csv", "w") as file:
        file.write(text)
    return run_predict("list.csv", *flags)


def read_all_files(results):
    return b"".join(
        bytes(path.relative_to(results)) + path.read_bytes() for path in results.rglob("*.*") if path.is_file()
    )


def erase_lesion(case_directory):
    edit_mask(case_directory / "lesion.nii.gz", lambda mask: mask[:10].fill(0))


def test_leading_zeros_are_ignored_and_rounded_ids_are_refused(tmp_path):
    for radius in (20, 30, 40, 50):
        save_chest(tmp_path / f"{radius}.nii", radius)
    lines = (
        "20.nii,017,43892",
        "30.nii,17,2020. 3. 16.",
        "40.nii,2.02003E+11,2020-03-02",
        "50.nii,2.02003E+11,2020-03-09",
    )
    rows = predict_manifest("\n".join(["image,patient,date", *lines]))
    assert [row["days"] for row in read_csv(tmp_path / "out/follow_up.csv")] == ["14"]
    assert [row["status"] for row in rows] == ["done", "done", "failed", "failed"]
    assert "a spreadsheet rounded it" in rows[2]["error"]


def test_two_patient_ids_under_one_manifest_row_fail_that_row(tmp_path):
    save_dicom_series(tmp_path / "x/1", make_chest(), SPACING, PatientID="1001")
    save_dicom_series(tmp_path / "x/2", make_chest(30), SPACING, PatientID="2002")
    save_chest(tmp_path / "y.nii", 20)
    rows = predict_manifest("image,patient\nx,1001\ny.nii,3003\n")
    assert [row["patient"] for row in rows] == ["", "", "3003"]
    assert [row["status"] for row in rows] == ["failed", "failed", "done"]
    assert "Line 2 of list.csv has scans with 2 different DICOM PatientIDs" in rows[0]["error"]


def test_replaced_scan_is_kept_but_neither_primary_nor_scored(tmp_path):
    save_chest(tmp_path / "data/images/a.nii", 30), save_chest(tmp_path / "b.nii", 50)
    manifest = "image,patient,date\ndata/images/a.nii,17,2020-03-02\nb.nii,17,2020-03-16\n"
    predict_manifest(manifest)
    erase_lesion(tmp_path / "out/a")  # a correction would otherwise make it primary
    save_chest(tmp_path / "data/images/a.nii", 40)
    old, new, _ = predict_manifest(manifest)
    assert [old["primary"], new["primary"]] == ["False", "True"]
    assert "has replaced this one" in old["warnings"]
    assert [row["case_before"] for row in read_csv(tmp_path / "out/follow_up.csv")] == [new["case"]]
    assert not (tmp_path / "out/manifest.csv").exists()
    predict_manifest(manifest, "--threshold=0.3")
    edit_mask(tmp_path / "out" / new["case"] / "lesion.nii.gz", lambda mask: mask[:10].fill(0))
    predict_manifest(manifest)
    truth, corrected = derive_masks(make_chest(40))["lesion"], derive_masks(make_chest(40)[10:])["lesion"]
    save_axial_nifti(tmp_path / "data/masks/a.nii", truth)
    assert run_cli("evaluate", "--data=data", "--masks=out", "--out=scores")[0]
    dice = json.loads((tmp_path / "scores/metrics.json").read_text())["dice"]
    assert dice == pytest.approx(2 * corrected.sum() / (corrected.sum() + truth.sum()))


def test_corrected_id_reaches_every_row_of_the_scan(tmp_path):
    save_chest(tmp_path / "a.nii")
    for threshold in (0.3, 0.5):
        predict_manifest("image,patient,date\na.nii,71,2020-03-02\n", f"--threshold={threshold}")
    rows = predict_manifest("image,patient,date\na.nii,17,2020-03-02\n")
    assert [row["patient"] for row in rows] == ["17", "17"]
    assert [row["primary"] for row in rows] == ["False", "True"]


def test_training_set_has_the_ids_of_the_table_and_no_others(tmp_path):
    for name, radius, patient in (("a", 40, "1001"), ("b", 30, "1001"), ("c", 20, "2002")):
        save_dicom_series(tmp_path / "in" / name, make_chest(radius), SPACING, PatientID=patient)
    run_predict("in")
    for name in "abc":
        erase_lesion(tmp_path / "out" / name)
    run_predict("in")
    assert [case.patient for case in find_cases("out")] == ["a", "a", "c"]
    run_predict("in/b", "--ids")
    assert [case.patient for case in find_cases("out")] == ["1001", "1001", "c"]


def test_two_users_results_share_no_hash_of_an_identifier(tmp_path, monkeypatch):
    tokens = []
    for user, (patient, study) in enumerate([("4711123", "1.2.3"), ("4711123", "1.2.3"), ("5822234", "1.2.4")]):
        monkeypatch.setenv("COVID_JAX_CACHE", str(tmp_path / f"cache{user}"))
        scan = tmp_path / f"{user}/scan"
        save_dicom_series(scan, make_chest(20 + 10 * user), SPACING, PatientID=patient, StudyInstanceUID=study)
        run_predict(scan, out=f"out{user}")
        content = read_all_files(tmp_path / f"out{user}")
        assert (tmp_path / f"cache{user}/keys/results.key").read_bytes() not in content
        tokens.append(set(re.findall(rb"\b[0-9a-f]{12,}\b", content)))
    assert tokens[0] & tokens[1] - tokens[2] == set()


def test_study_keeps_one_primary_row_under_another_users_key(tmp_path, monkeypatch):
    for number in (2, 3, 4):
        hu = make_chest(10 * number)
        save_dicom_series(tmp_path / f"s{number}", hu, SPACING, StudyInstanceUID="1.2.3", SeriesNumber=number)
    run_predict("s3", "s4")
    monkeypatch.setenv("COVID_JAX_CACHE", str(tmp_path / "other_cache"))
    assert [row["primary"] for row in run_predict("s2", "s3")] == ["True", "False", "False"]


def test_untyped_directory_names_are_not_stored_yet_scans_are_located(tmp_path):
    results = tmp_path / "out"
    for name, radius in (("Quixote", 30), ("Panza", 40)):
        os.chdir(save_chest(tmp_path / name / "ct.nii", radius).parent)
        run_predict("ct.nii", out=results)
    save_dicom_series(tmp_path / "Dulcinea", make_chest(20), SPACING)
    os.chdir(tmp_path / "Dulcinea")
    erase_lesion(results / "ct")
    rows = run_predict(".", out=results)
    assert [row["corrected"] for row in rows] == ["True", "False", "False"]
    assert [row["primary"] for row in rows] == ["True"] * 3
    assert re.findall(rb"Quixote|Panza|Dulcinea", read_all_files(results)) == []


def test_demographics_need_ids_and_headers_are_escaped(tmp_path):
    tags = {"Manufacturer": "ACME", "PatientAge": "018M", "PatientSex": "F"}
    save_dicom_series(tmp_path / "a", make_chest(), SPACING, **tags)
    (row,) = predict_manifest("image,=2+2\na,x\n")
    assert row["manufacturer"] == "ACME"
    assert row["'=2+2"] == "x"
    assert not {"age", "sex"} & row.keys()
    (row,) = run_predict("a", "--ids")
    assert row["age"] == "1.5"
    assert row["sex"] == "F"


@pytest.mark.parametrize("out", ["out", "site/p1"])
def test_scan_beside_earlier_results_is_found(tmp_path, out):
    save_chest(tmp_path / "site/p1/ct.nii"), save_chest(tmp_path / "site/p2/ct.nii", 30)
    run_predict("site/p1/ct.nii", "--slicer", out="site/p1")
    assert [row["input"] for row in run_predict("site", out=out)] == ["site/p1/ct.nii", "site/p2/ct.nii"]


def test_symlinked_case_directory_stays_a_link(tmp_path):
    run_predict(save_chest(tmp_path / "in/a.nii"))
    (tmp_path / "out/a").symlink_to(shutil.move("out/a", tmp_path / "elsewhere"))
    erase_lesion(tmp_path / "elsewhere")
    save_chest(tmp_path / "in/b.nii", 30)
    assert [row["status"] for row in run_predict("in")] == ["done", "done"]
    assert (tmp_path / "out/a").is_symlink()
    assert json.loads((tmp_path / "elsewhere/summary.json").read_text())["corrected"]
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "in", "out"]
