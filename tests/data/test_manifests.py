"""Manifests and dataset layouts as users save them, through the command line."""

import datetime

import openpyxl
import pytest

from covid_jax import cli
from covid_jax.data.sources import find_cases
from covid_jax.errors import UserError
from covid_jax.utils.spreadsheet import make_names_unique, read_table
from tests.builders import make_noise_image, make_rectangle_mask, save_dicom_series, save_image, save_nifti
from tests.chests import read_summary_table, save_chest, segmented_volumes  # noqa: F401

pytestmark = pytest.mark.usefixtures("segmented_volumes")


def save_workbook(path, rows, **number_formats):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell, number_format in number_formats.items():
        workbook.active[cell].number_format = number_format
    workbook.save(path)
    return workbook


def save_labelled_volumes(root, image_names, mask_names):
    for seed, name in enumerate(image_names):
        save_nifti(root / name, make_noise_image(seed)[..., None])
    for name in mask_names:
        save_nifti(root / name, make_rectangle_mask()[..., None])


def run_predict(manifest):
    save_chest(manifest.parent / "a.nii")
    cli.main(["predict", str(manifest), f"--out={manifest.parent / 'out'}"])
    return read_summary_table(manifest.parent / "out")["a"]


def run_inspect(source, tmp_path):
    cli.main(["inspect", str(source), f"--out={tmp_path / 'out'}"])


def test_clinical_repeated_and_unnamed_columns_are_carried(tmp_path):
    (tmp_path / "list.csv").write_text("filename,Ct,PT,PID,Seg,Lungs,CRP,CRP,\na.nii,31,12.5,no,70,clear,84,10,note\n")
    row = run_predict(tmp_path / "list.csv")
    expected = {"Ct": "31", "PT": "12.5", "PID": "no", "Seg": "70", "Lungs": "clear", "CRP": "84", "CRP_2": "10"}
    assert {name: row[name] for name in expected} == expected
    assert row["column_9"] == "note"
    assert not row.get("patient")


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ('a.nii,"long COVID\nb.nii,none\n', 2),
        ('a.nii,none\nb.nii,"long COVID', 3),
        ('a.nii,"long COVID\nb.nii,"none"\n', 2),
        ('b.nii,"\na.nii,"\n', 2),
        ('a.nii,"long COVID\n' + "b.nii,none\n" * 20_000, 2),
    ],
    ids=["first row", "last row", "before a quoted cell", "ditto marks", "beyond the field size limit"],
)
def test_an_unclosed_quote_is_an_error_with_its_line(rows, line, tmp_path):
    (tmp_path / "list.csv").write_text("image,note\n" + rows)
    with pytest.raises(SystemExit, match=f"Line {line} of .* not closed"):
        run_predict(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("gbk", text) for text in ("重症监护室", "男", "肺炎 CT")),
        *(("shift_jis", text) for text in ("集中治療室", "テスト", "山田", "男")),
        *(("cp1251", text) for text in ("реанимация", "да", "м", "ДЖ-2")),
    ],
)
def test_another_code_page_is_refused_with_the_remedy(encoding, text, tmp_path):
    (tmp_path / "list.csv").write_bytes(f"image,ward\r\na.nii,{text}\r\n".encode(encoding))
    with pytest.raises(SystemExit, match=r"UTF-8 or as \.xlsx"):
        cli.main(["predict", str(tmp_path / "list.csv"), f"--out={tmp_path / 'out'}"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_supported_encodings_are_read_as_typed(encoding, tmp_path):
    texts = ["Zoë", "Größe", "informação", "38 °C", "µg/L", "cm³ ±", "naïve \u2013 “A”", "5 €", "Hämäläinen", "déjà vu"]
    for text in texts + (["男", "м", "да", "テスト", "é", "남"] if encoding != "cp1252" else []):
        (tmp_path / "list.csv").write_bytes(f"id,ward\r\n1,{text}\r\n".encode(encoding))
        assert read_table(tmp_path / "list.csv").rows[0].cells == ["1", text]


@pytest.mark.parametrize(
    "text",
    [
        'id,"Weight, kg",note\n017,"80,5","a, b\nc"\n',
        'Study, 2020\n\nid;Weight, kg;note\n017;80,5;"a, b\nc"\n;;\n',
        'Study\t\t\t\n\tid\tWeight, kg\tnote\n\t017\t80,5\t"a, b\nc"\n',
    ],
)
def test_a_table_needs_no_known_column(text, tmp_path):
    (tmp_path / "clinical.csv").write_text(text)
    table = read_table(tmp_path / "clinical.csv")
    assert table.header == ["id", "Weight, kg", "note"]
    assert [row.cells for row in table.rows] == [["017", "80,5", "a, b\nc"]]


def test_a_numbered_name_does_not_replace_an_existing_one():
    assert make_names_unique(["CRP", "CRP", "CRP_2", "CRP"]) == ["CRP", "CRP_3", "CRP_2", "CRP_4"]


def test_workbook_cells_are_read_as_displayed(tmp_path):
    values = [17, 17, 202003020017, 1234567890123456789, 0.1 + 0.2, 0.25, True, datetime.datetime(2020, 3, 2, 14, 30)]
    rows = [["Cohort"], [], list("abcdefgh"), values]
    save_workbook(tmp_path / "a.xlsx", rows, A4="000", B4='"P"0000', F4="0%", H4="dd/mm/yy")
    (row,) = read_table(tmp_path / "a.xlsx").rows
    assert row.cells == ["017", "P0017", "202003020017", "1.23456789012346E+18", "0.3", "25%", "TRUE", "2020-03-02"]
    assert row.line == 4


def test_a_workbook_is_a_manifest_for_predict(tmp_path):
    rows = [["image", "patient", "date", "ward"], ["a.nii", 17, datetime.date(2020, 3, 2), "重症监护室"]]
    save_workbook(tmp_path / "list.xlsx", rows, B2="000")
    row = run_predict(tmp_path / "list.xlsx")
    assert row["patient"] == "017"
    assert row["date"] == "2020-03-02"
    assert row["ward"] == "重症监护室"


def test_a_workbook_is_a_dataset_manifest_with_merged_patient_cells(tmp_path, capsys):
    save_labelled_volumes(tmp_path, [f"{index}.nii" for index in range(4)], ["mask.nii"])
    rows = [["image", "mask", "patient"], *([f"{index}.nii", "mask.nii", index] for index in range(4))]
    workbook = save_workbook(tmp_path / "manifest.xlsx", rows)
    workbook.active.merge_cells("C2:C3")
    workbook.create_sheet("Notes", 0).append(["Exported by", "radiology"])
    workbook.save(tmp_path / "manifest.xlsx")
    run_inspect(tmp_path, tmp_path)
    assert "3 patients" in capsys.readouterr().out
    workbook.copy_worksheet(workbook["Sheet"])
    workbook.save(tmp_path / "manifest.xlsx")
    with pytest.raises(SystemExit, match="each of the sheets Sheet, Sheet Copy"):
        run_inspect(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("patient", "2.02003E+11", "a spreadsheet rounded it"),
        ("PID", "7", "values repeat in its column 'PID'"),
        ("case", "1", "values repeat in its column 'case'"),
    ],
)
def test_a_dataset_with_unknowable_patients_is_refused(column, value, message, tmp_path):
    save_labelled_volumes(tmp_path, ["a.nii", "b.nii"], ["mask.nii"])
    (tmp_path / "manifest.csv").write_text(f"image,mask,{column}\na.nii,mask.nii,{value}\nb.nii,mask.nii,{value}\n")
    with pytest.raises(SystemExit, match=message):
        run_inspect(tmp_path, tmp_path)


def test_two_patient_ids_under_one_dataset_row_are_refused(chest_phantom, tmp_path):
    for patient_id in ("1001", "2002"):
        save_dicom_series(tmp_path / "x" / patient_id, chest_phantom.hu[:2, :8, :8], PatientID=patient_id)
    (tmp_path / "manifest.csv").write_text("image,label,patient\nx,covid,1001\n")
    with pytest.raises(SystemExit, match="2 different DICOM PatientIDs"):
        run_inspect(tmp_path, tmp_path)


def test_ambiguous_names_are_resolved_by_their_values(tmp_path):
    save_labelled_volumes(tmp_path, ["a.nii", "b.nii"], ["mask.nii"])
    (tmp_path / "manifest.csv").write_text("ct,seg,GT,set\na.nii,mask.nii,40,A\nb.nii,mask.nii,35,B\n")
    cases = find_cases(str(tmp_path))
    assert [case.mask.name for case in cases] == ["mask.nii"] * 2
    assert [case.split for case in cases] == [None] * 2
    (tmp_path / "manifest.csv").write_text("image,set\na.nii,train\nb.nii,tset\n")
    with pytest.raises(UserError, match="'tset' in the column 'set'"):
        find_cases(str(tmp_path))


@pytest.mark.parametrize(
    ("image_name", "mask_name", "unlabelled_image", "patient_count"),
    [
        ("Train/volume-covid19-A-{}_ct.nii.gz", "Train/volume-covid19-A-{}_seg.nii.gz", "Validation/x_ct.nii.gz", 3),
        ("{}.nii.gz", "labels/final/{}.nii.gz", "x.nii.gz", 4),
    ],
    ids=["COVID-19-20", "MONAI Label"],
)
def test_layout_is_read(image_name, mask_name, unlabelled_image, patient_count, tmp_path, capsys):
    names = ["0001", "0002", "0003_day000", "0003_day008"]
    images, masks = [*map(image_name.format, names), unlabelled_image], [*map(mask_name.format, names)]
    predictions = ["labels/original/x.nii.gz"] if "final" in mask_name else []
    save_labelled_volumes(tmp_path / "data", images, masks + predictions)
    run_inspect(tmp_path / "data", tmp_path)
    output = capsys.readouterr().out
    assert f"{patient_count} patients" in output
    assert f"no mask: {unlabelled_image}" in output


@pytest.mark.parametrize(
    "directories", [("JPEGImages", "SegmentationClass", "SegmentationObject"), ("default", "defaultannot")]
)
def test_a_cvat_export_is_not_read_as_classes(directories, tmp_path):
    for name in directories:
        save_image(tmp_path / "data" / name / "a.png", make_rectangle_mask())
    with pytest.raises(SystemExit, match=r"CVAT.* masks in masks/"):
        run_inspect(tmp_path / "data", tmp_path)
