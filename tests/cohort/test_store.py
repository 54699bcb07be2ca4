"""Repeated calls on one results directory, through the command line."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import covid_jax
from covid_jax import UserError, cli
from tests.builders import PATIENT_IDENTIFIERS, save_dicom_series
from tests.chests import SPACING, compute_lesion_percent, edit_mask, make_chest, read_summary_table, save_chest

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes")


@pytest.fixture(autouse=True)
def use_tmp_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def results(tmp_path):
    return tmp_path / "out"


def run_predict(*arguments):
    cli.main(["predict", *map(str, arguments), "--out=out"])


def read_column(results, column):
    return [row[column] for row in read_summary_table(results).values()]


def read_statuses(results):
    return {name: row["status"] for name, row in read_summary_table(results).items()}


def test_rows_name_their_input_paths(tmp_path, results):
    save_chest(tmp_path / "in/site/p17/ct.nii", 30)
    save_chest(tmp_path / "in/site/p42/CT.nii.gz", 40)
    save_chest(tmp_path / "in/alone.nii", 50)
    save_chest(tmp_path / os.fsdecode(b"in/M\xfcller.nii"), 55)
    with zipfile.ZipFile("in/p50.zip", "w") as archive:
        archive.write(save_chest(tmp_path / "zipped.nii", 60), "DATA/scan.nii")
    run_predict("in")
    assert {name: row["input"] for name, row in read_summary_table(results).items()} == {
        "alone": "in/alone.nii",
        "M%fcller": r"in/M\xfcller.nii",
        "p50": "in/p50.zip/DATA/scan.nii",
        "site_p17_ct": "in/site/p17/ct.nii",
        "site_p42_CT": "in/site/p42/CT.nii.gz",
    }
    assert read_summary_table(results)["alone"]["lesion_percent"] == str(
        round(compute_lesion_percent(make_chest(50)), 2)
    )
    run_predict(save_chest(tmp_path / "in/site/p99/ct.nii", 20))
    assert "p99_ct" in read_summary_table(results)


def test_each_study_has_one_primary_series_and_ids_are_opt_in(tmp_path, results):
    study = {"StudyInstanceUID": "1.2.3", "StudyDate": "20200403", "ConvolutionKernel": "B70f"}
    thin = make_chest(40, (40, 48, 60), (7.5, 6, 6))
    save_dicom_series(tmp_path / "in/p1/thick", make_chest(), SPACING, SeriesNumber=2, **study)
    save_dicom_series(tmp_path / "in/p1/thin", thin, (7.5, 6, 6), SeriesNumber=3, **study)
    save_dicom_series(tmp_path / "in/p1/top", thin[:12], (2, 6, 6), SeriesNumber=4, **study)
    save_dicom_series(tmp_path / "in/p2", make_chest(30), SPACING, PatientID="other")
    run_predict("in")
    rows = read_summary_table(results)
    assert [name for name, row in rows.items() if row["primary"] == "True"] == ["p2", "thin"]
    assert rows["thin"]["series"] == "3"
    assert rows["thin"]["slice_count"] == "40"
    assert rows["thin"]["slice_mm"] == "7.5"
    assert rows["thin"]["kernel"] == "B70f"
    written = b"".join(os.fsencode(path) + path.read_bytes() for path in results.rglob("*") if path.is_file())
    assert not [value for value in (*PATIENT_IDENTIFIERS.values(), "2020-04-03", "1.2.3") if value.encode() in written]
    run_predict("in", "--ids")
    row = read_summary_table(results)["thin"]
    assert row["patient"] == PATIENT_IDENTIFIERS["PatientID"]
    assert row["date"] == "2020-04-03"
    assert row["study_uid"] == "1.2.3"


def test_finished_cases_are_identified_by_content_and_model(tmp_path, results, segmented_volumes):
    save_chest(tmp_path / "in/a.nii")
    run_predict("in")
    os.rename("in", "moved")
    os.rename("moved/a.nii", "moved/renamed.nii")
    run_predict("moved")
    assert len(segmented_volumes) == 1
    assert read_summary_table(results)["a"]["input"] == "moved/renamed.nii"
    run_predict("moved", "--redo")
    assert len(segmented_volumes) == 2
    assert list(read_summary_table(results)) == ["a"]
    run_predict("moved", "--to_hu=1,0")
    run_predict("moved", "--to_hu=1,0")
    run_predict("moved")
    assert len(segmented_volumes) == 3
    assert list(read_summary_table(results)) == ["a"]
    run_predict("moved", "--model=other")
    assert read_column(results, "model") == ["stand-in", "other"]
    assert read_column(results, "primary") == ["False", "True"]
    run_predict("moved", "--threshold=0.5")
    run_predict("moved", "--threshold=0.3")
    assert sorted(row["threshold"] for row in read_summary_table(results).values()) == ["0.3", "0.5", "0.5"]


def test_new_scan_at_a_used_path_is_a_new_case_and_a_duplicate_is_skipped(tmp_path, results):
    run_predict(save_chest(tmp_path / "in/a.nii", 30))
    shutil.copy(save_chest(tmp_path / "in/a.nii", 50), "in/copy.nii")
    for _ in range(2):
        run_predict("in")
        first, second, copy = read_summary_table(results).values()
        assert float(first["lesion_percent"]) < float(second["lesion_percent"])
        assert copy["status"] == "skipped"
        assert copy["error"] == f"This is the same scan as the case {second['case']}."


def test_failed_row_stays_until_its_case_succeeds(tmp_path, results):
    save_chest(tmp_path / "in/good.nii")
    for name in ("bad.nii", "packed.zip"):
        (tmp_path / "in" / name).write_bytes(b"cut")
    with pytest.raises(SystemExit, match="2 of 3 cases failed"):
        run_predict("in")
    run_predict(save_chest(tmp_path / "other.nii", 20))
    os.rename("in", "moved")
    covid_jax.predict("moved", results)
    assert read_statuses(results) == {"bad": "failed", "good": "done", "other": "done", "packed": "failed"}
    save_chest(tmp_path / "moved/bad.nii", 30)
    with zipfile.ZipFile("moved/packed.zip", "w") as archive:
        archive.write(save_chest(tmp_path / "zipped.nii", 60), "scan.nii")
    run_predict("moved")
    assert read_statuses(results) == dict.fromkeys(("bad", "good", "other", "packed"), "done")


def test_manifest_columns_are_copied_as_text(tmp_path, results):
    save_chest(tmp_path / "data/p1/ct.nii")
    save_chest(tmp_path / "data/p2/ct.nii", 30)
    lines = ["Image;patient;Base excess;severity", "p1/ct.nii;007;-2.5;=1+1", "p2/ct.nii;008;;mild", "lost.nii;009;1;"]
    (tmp_path / "data/list.csv").write_text("\n".join(lines), "utf-8-sig")
    rows = covid_jax.predict("data/list.csv", results)
    assert len({tuple(row) for row in rows}) == 1
    assert not [value for row in rows for value in row.values() if isinstance(value, dict | list)]
    run_predict("data/p1")
    assert read_column(results, "status") == ["failed", "done", "done"]
    assert read_column(results, "patient") == ["009", "007", "008"]
    assert read_column(results, "Base excess") == ["1", "-2.5", ""]
    assert read_column(results, "manifest_severity") == ["", "'=1+1", "mild"]


def test_user_files_are_never_overwritten(tmp_path, results):
    user_files = [results / "summary.csv", results / "index.html", results / "A/lesion.nii.gz"]
    (results / "A").mkdir(parents=True)
    for path in user_files:
        path.write_text("user content")
    with pytest.raises(UserError, match="not written by covid-jax"):
        covid_jax.predict(save_chest(tmp_path / "a.nii"), results)
    user_files[0] = user_files[0].rename(results / "old.csv")
    (row,) = covid_jax.predict("a.nii", results)
    case = results / row["case"]
    for path in (results / "summary.csv", case / "report.html", case / "notes.txt"):
        path.write_text("user content")
    run_predict("a.nii", "--redo")
    user_files += [results / "summary_edited.csv", case / "report_edited.html", case / "notes.txt"]
    assert {path.read_text() for path in user_files} == {"user content"}
    assert list(read_summary_table(results)) == [row["case"]]


def test_url_is_refused_as_output_directory(tmp_path):
    with pytest.raises(SystemExit, match="local directory"):
        cli.main(["predict", "a.nii", "--out=gs://bucket/out"])
    assert not list(tmp_path.iterdir())


def test_concurrent_calls_keep_all_cases(tmp_path, results):
    for number, name in enumerate(("A/ct", "A/a", "B/ct", "B/b")):
        save_chest(tmp_path / f"{name}.nii", 20 + 10 * number)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: covid_jax.predict(name, results), "AB"))
    assert sorted(row["input"] for row in read_summary_table(results).values()) == [
        "A/a.nii",
        "A/ct.nii",
        "B/b.nii",
        "B/ct.nii",
    ]


def test_crash_before_any_rename_is_recoverable(tmp_path, results, monkeypatch):
    """Snapshots the directory before each rename, and resumes from every snapshot."""
    run_predict(save_chest(tmp_path / "in/a.nii"))
    edit_mask(results / "a/lesion.nii.gz", lambda mask: mask[:10].fill(0))
    corrected, snapshots = (results / "a/lesion.nii.gz").read_bytes(), []
    save_chest(tmp_path / "in/b.nii", 30)
    (tmp_path / "in/c.nii").write_bytes(b"cut")

    def add_snapshot(rename):
        def wrapped(source, target):
            if "staging" not in os.path.dirname(target):
                snapshots.append(shutil.copytree(results, tmp_path / f"copy{len(snapshots)}"))
            return rename(source, target)

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", add_snapshot(os.rename))
        patch.setattr(os, "replace", add_snapshot(os.replace))
        covid_jax.predict("in", results)
    assert len(snapshots) > 8
    for copy in snapshots:
        assert all((case / "summary.json").exists() for case in copy.glob("[ab]"))
        covid_jax.predict("in", copy)
        assert read_summary_table(copy) == read_summary_table(results)
        assert (copy / "a/lesion.nii.gz").read_bytes() == corrected
        assert sorted(os.listdir(copy)) == sorted(os.listdir(results))
