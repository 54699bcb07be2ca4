"""Results directories that earlier releases wrote."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

import covid_jax
from covid_jax import UserError
from tests.builders import read_csv
from tests.chests import edit_mask, read_case_summary, read_summary_table, save_chest

pytest_plugins = ["tests.chests"]
FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_2_MODEL_ID, FORMAT_2_THRESHOLD = "fast 31ac5a32c334", 174 / 255  # of the weights that format 2 bundled


@pytest.fixture
def format_2_results(tmp_path, monkeypatch):
    for name in ("results", "scans"):
        shutil.copytree(FIXTURES / "format_2" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "results"


def read_format_2_table(results):
    """Returns the rows with the columns that the current format adds, which are empty for these scans."""
    added_columns = dict.fromkeys(("manufacturer", "overrides", "effusion_ml"), "")
    return {name: row | added_columns for name, row in read_summary_table(results).items()}


def read_files(directory, pattern):
    return {path: path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


def read_embedded_data(page):
    return json.loads(page.read_text().split('<script id="data" type="application/json">')[1].split("</script>")[0])


def test_format_2_resumes_with_the_same_files_and_tables(format_2_results, segmented_volumes):
    results = format_2_results
    expected_rows = read_format_2_table(results)
    case_files = {path: data for name in expected_rows for path, data in read_files(results / name, "**/[!.]*").items()}
    expected_tables = {name: read_csv(results / name) for name in ("follow_up.csv", "manifest.csv")}
    expected_tables["manifest.csv"][0]["patient"] = "018"  # format 2 wrote the case's name
    expected_tables["follow_up.csv"][0]["effusion_ml_change"] = ""
    expected_slices = read_embedded_data(results / "follow_up/first.html")
    (results / "follow_up/first.html").unlink()
    covid_jax.predict("scans/manifest.csv", results, model=FORMAT_2_MODEL_ID, threshold=FORMAT_2_THRESHOLD)
    assert segmented_volumes == []
    rows = read_summary_table(results)
    assert "broken.nii.gz" in rows["broken"]["error"]
    expected_rows["broken"]["error"] = rows["broken"]["error"]  # a failed case is retried
    assert rows == expected_rows
    assert len(case_files) == 21
    assert {path: path.read_bytes() for path in case_files} == case_files
    assert {name: read_csv(results / name) for name in expected_tables} == expected_tables
    assert read_embedded_data(results / "follow_up/first.html") == expected_slices
    assert not list(results.rglob("*_edited*"))


def test_format_2_is_migrated_once_and_its_cases_can_be_corrected(format_2_results, segmented_volumes, tmp_path):
    results = format_2_results
    expected_rows = read_format_2_table(results)
    covid_jax.predict(save_chest(tmp_path / "new.nii"), results)
    rows = read_summary_table(results)
    assert {name: rows[name] for name in expected_rows} == expected_rows
    record_paths = [*results.glob("*/.case.json"), *results.glob(".covid_jax/failures/*.json")]
    assert [json.loads(path.read_text())["format"] for path in record_paths] == [3] * 5

    (results / "first/report.html").unlink()  # the follow-up page no longer depends on it
    mask = edit_mask(results / "second/lesion.nii.gz", lambda mask: mask.fill(0))
    covid_jax.predict("new.nii", results)
    assert read_case_summary(results / "second")["lesion_pixels"] == mask.sum()
    assert read_csv(results / "follow_up.csv")[0]["change"] == "decrease"
    before, after = read_embedded_data(results / "follow_up/first.html")
    assert any("lesion" in view["outlines"] for view in before["views"])
    assert not any("lesion" in view["outlines"] for view in after["views"])
    assert not list(results.rglob("*_edited*"))


def test_format_2_loses_its_unkeyed_hashes(format_2_results, segmented_volumes, tmp_path):
    origins = [json.loads(path.read_text())["origin"] for path in format_2_results.glob("*/.case.json")]
    old_hashes = {origin[key].encode() for origin in origins for key in ("study", "person")}
    assert len(old_hashes) == 5
    covid_jax.predict(save_chest(tmp_path / "new.nii"), format_2_results)
    content = b"".join(read_files(format_2_results, "**/*").values())
    assert [value for value in old_hashes if value in content] == []


def test_format_2_header_overrides_apply_to_later_corrections(format_2_results, segmented_volumes, tmp_path):
    results = format_2_results
    record = json.loads((results / "first/.case.json").read_text())
    record["options"]["stated"] = "[[1.0, 50.0], null, null]"  # --to_hu=1,50
    (results / "first/.case.json").write_text(json.dumps(record))
    edit_mask(results / "first/lesion.nii.gz", lambda mask: mask[:3].fill(0))
    covid_jax.predict(save_chest(tmp_path / "new.nii"), results)
    expected_hu = record["figures"]["lung_mean_hu"] + 50
    assert read_case_summary(results / "first")["lung_mean_hu"] == pytest.approx(expected_hu, abs=0.1)


def test_format_2_case_without_its_report_keeps_its_follow_up(format_2_results, segmented_volumes, tmp_path):
    (format_2_results / "first/report.html").write_text("edited")
    covid_jax.predict(save_chest(tmp_path / "new.nii"), format_2_results)
    assert "In 14 days" in (format_2_results / "follow_up/first.html").read_text()


@pytest.mark.parametrize("pattern", ["first/.case.json", ".covid_jax/failures/*.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 4}', "has format 4.*Upgrade"), ('{"format": 3}', "cannot be read"), ("[]", "cannot be read")],
)
def test_newer_or_damaged_record_is_refused(format_2_results, pattern, content, message):
    (path,) = format_2_results.glob(pattern)
    path.write_text(content)
    visible_files = read_files(format_2_results, "[!.]*") | read_files(format_2_results, "[!.]*/[!.]*")
    with pytest.raises(UserError, match=message):
        covid_jax.predict("scans/manifest.csv", format_2_results)
    assert path.read_text() == content
    assert {path: path.read_bytes() for path in visible_files} == visible_files


def test_format_1_keeps_its_rows_and_masks(tmp_path, segmented_volumes):
    scan = shutil.copy(FIXTURES / "format_1/results_scan.nii.gz", tmp_path / "chest.nii.gz")
    results = shutil.copytree(FIXTURES / "format_1/results", tmp_path / "out", copy_function=shutil.copy)
    # Format 1 identifies a case by a hash of its input's absolute path, so this is the summary that it writes here.
    input_hash = hashlib.sha256(os.fsencode(f"{scan.resolve()}/")).hexdigest()[:16]
    summary = read_case_summary(results / "chest") | {"input_hash": input_hash}
    (results / "chest/summary.json").write_text(json.dumps(summary))
    original_rows = read_summary_table(results)
    mask = edit_mask(results / "chest/lesion.nii.gz", lambda mask: mask[:3].fill(0))
    mask_files = read_files(results, "*/*.nii.gz")

    covid_jax.predict(save_chest(tmp_path / "new.nii"), results)
    assert not [path for path, content in read_files(results, "**/*").items() if input_hash.encode() in content]
    rows = read_summary_table(results)
    assert rows["broken"]["status"] == "failed"
    assert rows["broken"]["error"] == original_rows["broken"]["error"]
    assert float(rows["chest"]["lesion_percent"]) == round(float(original_rows["chest"]["lesion_percent"]), 2)

    for redo in (False, True):
        (new_row,) = covid_jax.predict(scan, results, redo=redo)
        migrated_row = read_summary_table(results)["chest"]
        assert migrated_row["corrected"] == "True"
        assert migrated_row["primary"] == "True"
        assert migrated_row["model"] == original_rows["chest"]["model"]
        assert read_case_summary(results / "chest")["lesion_pixels"] == mask.sum()
        assert new_row["status"] == "done"
        assert new_row["primary"] is False
    assert {path: path.read_bytes() for path in mask_files} == mask_files
