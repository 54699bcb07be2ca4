import csv
import statistics
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

import covid_jax
from covid_jax import UserError, cli
from covid_jax.reports.figures import Chart
from tests.builders import read_csv
from tests.chests import compute_lesion_percent, make_chest, save_chest
from tests.cohorts import make_cohort, make_scan_row, write_cohort

pytest_plugins = ["tests.chests"]


@pytest.fixture
def run_analysis(tmp_path, monkeypatch):
    """Returns a function that analyzes rows into tmp_path/out. Figures are built but not rendered, to save time."""
    monkeypatch.setattr(Chart, "files", {"svg": b""})

    def run(scans, clinical, outcome="icu", **options):
        covid_jax.analyze(*write_cohort(tmp_path, scans, clinical), outcome, tmp_path / "out", **options)
        return {name: read_csv(tmp_path / "out" / f"{name}.csv") for name in ("joined", "unmatched", "associations")}

    return run


def read_cells(path):
    return {name: cells for name, *cells in csv.reader(path.read_text(encoding="utf-8-sig").splitlines())}


def test_command_writes_table_1_and_every_figure(tmp_path):
    scans, clinical = make_cohort(60)
    results, clinical_path = write_cohort(tmp_path, scans, clinical)
    flags = ["--outcome=ICU", "--covariates=age,sex", "--reader_score=reader", f"--out={tmp_path / 'out'}"]
    cli.main(["analyze", str(results), f"--clinical={clinical_path}", *flags])
    table, cases = read_cells(tmp_path / "out/tables/table_1.csv"), [row for row in clinical if row["icu"] == "yes"]
    low, median, high = statistics.quantiles([row["age"] for row in cases], method="inclusive")
    male_count = sum(row["sex"] == "M" for row in cases)
    assert table["Characteristic"][2] == f"ICU: yes (n = {len(cases)})"
    assert table["Age"][2] == f"{median:.1f} ({low:.1f} to {high:.1f})"
    assert table["Sex: male"][2] == f"{male_count} ({100 * male_count / len(cases):.0f}%)"
    assert "Manufacturer: GE" in table
    figures = {path.stem for path in tmp_path.glob("out/figures/*.png")}
    assert figures >= {"distribution_lesion_percent", "roc", "odds_ratios", "agreement", "bland_altman"}


def test_results_of_predict_are_matched_by_case_name(tmp_path, segmented_volumes, run_analysis):
    covid_jax.predict([save_chest(tmp_path / "017.nii.gz")], tmp_path / "study")
    (tmp_path / "clinical.csv").write_text("ID;icu\n17;ja\n")
    rows = covid_jax.analyze(tmp_path / "study", tmp_path / "clinical.csv", "icu", tmp_path / "out")
    (joined,) = read_csv(tmp_path / "out/joined.csv")
    assert float(joined["lesion_percent"]) == pytest.approx(compute_lesion_percent(make_chest()), abs=0.01)
    assert rows[0]["odds_ratio"] is None
    assert "too few" in (tmp_path / "out/report.html").read_text()


def test_every_patient_is_joined_or_has_a_reason(run_analysis, tmp_path):
    scans = [make_scan_row("001", 30.0, date="2020-04-09"), make_scan_row("1", 20.0, date="2020-04-02")]
    scans += [make_scan_row("1", 5.0, primary=False), make_scan_row("1", 7.0, date="")]
    scans += [make_scan_row("2", None, status="failed", error="Truncated file"), make_scan_row("3"), make_scan_row("")]
    scans += [make_scan_row("5", date="03/04/2020"), make_scan_row("5", date="04/03/2020")]
    clinical = [{"patient": patient, "icu": "no"} for patient in ("1", "1.0", "2", "4", "5", "")]
    tables = run_analysis(scans, clinical)
    assert [(row["patient"], row["lesion_percent"]) for row in tables["joined"]] == [("1", "20.0")]
    assert [(row["patient"], row["reason"]) for row in tables["unmatched"]] == [
        ("", "Clinical row without a patient id"),
        ("", "Scan without a patient id"),
        ("2", "No usable scan"),
        ("3", "Not in the clinical file"),
        ("5", "Several scans whose dates are missing or ambiguous"),
        ("4", "No scan"),
    ]
    assert "Truncated file" in tables["unmatched"][2]["detail"]
    assert read_cells(tmp_path / "out/tables/flow.csv")["In the results or the clinical file"] == ["7"]


def test_clinical_date_selects_the_nearest_scan(run_analysis):
    scans = [make_scan_row(patient, day, date=f"2020-04-{day:02}") for patient in "123" for day in (1, 20)]
    visits = [("1", "18.04.2020"), ("2", "20.04.2020"), ("2", "02.04.2020"), ("3", "01.09.2020")]
    tables = run_analysis(scans, [{"patient": patient, "CT date": day, "icu": 0} for patient, day in visits])
    assert [row["date"] for row in tables["joined"]] == ["2020-04-20", "2020-04-01"]
    assert [row["days_after_clinical_date"] for row in tables["joined"]] == ["2", "-1"]
    assert [row["patient"] for row in tables["unmatched"]] == ["3"]


@pytest.mark.parametrize(
    ("cells", "event", "expected"),
    [
        (["1", "0", "1,0", ""], None, ["1", "0", "1", ""]),
        (["Died", "alive", "dead", "n/a"], None, ["1", "0", "1", ""]),
        (["1", "2", "2", "1"], "2", ["0", "1", "1", "0"]),
        (["Y", "no", "yes", "N"], "n", ["0", "1", "0", "1"]),
        (["mild", "Severe", "critical", "severe"], "severe,critical", ["0", "1", "1", "1"]),
    ],
)
def test_event_level(run_analysis, cells, event, expected):
    clinical = [{"patient": index, "icu": cell} for index, cell in enumerate(cells, start=1)]
    tables = run_analysis([make_scan_row(patient) for patient in "1234"], clinical, event=event)
    assert [row["event"] for row in tables["joined"]] == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("patient,icu\n1,1\n2,2", {}, "has the values 1, 2. .*--event"),
        ("patient,icu\n1,x\n2,", {}, "only the value x"),
        ("patient,icu\n1,yes\n2,no", {"event": "maybe"}, "--event is 'maybe'"),
        ("patient,icu\n1,yes\n01,no", {}, "Lines 2 and 3 .* differ in icu"),
        ("patient,icu\n1,yes\n1.23457E+11,no", {}, "Line 3 .* scientific notation"),
        ("patient,icu\nA,yes\nB,no", {}, "No patient is in both files"),
        ("patient,icu,icu\n1,yes,no", {}, "several columns named 'icu'"),
        ("patient,icu,date\n1,yes,03/04/2020", {}, "Line 2 .* ambiguous date"),
        ("patient,icu", {}, "has no rows"),
        ("number,icu\n1,yes", {}, "no patient id"),
        ("patient,death\n1,yes", {}, "--outcome names 'icu'.* patient, death"),
        ("patient,icu,crp\n1,yes,7\n2,no,<5", {"covariates": "crp"}, "Line 3 .* is a limit"),
        ("patient,icu,score\n1,yes,7\n2,no,40", {"reader_score": "score"}, "Line 3 .* from 0 to 25"),
    ],
)
def test_doubtful_clinical_file_is_refused(tmp_path, text, options, message):
    results, clinical_path = write_cohort(tmp_path, [make_scan_row("1"), make_scan_row("2")], [])
    clinical_path.write_text(text)
    with pytest.raises(UserError, match=message):
        covid_jax.analyze(results, clinical_path, "icu", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_german_csv_and_workbook_give_the_result_of_a_clean_file(run_analysis, tmp_path):
    scans, clinical = make_cohort(50)
    run_analysis(scans, clinical, covariates="crp")
    rows = [["Übersicht"], [], ["Patient ID", *list(clinical[0])[1:]], *(list(row.values()) for row in clinical)]
    text = "\r\n".join(";".join(map(str, row)) for row in rows).replace(".", ",").replace("yes", "Ja")
    (tmp_path / "german.csv").write_text(text + "\r\nMittelwert;61;;80;0,4", encoding="cp1252")
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "clinical.xlsx")
    for name in ("german.csv", "clinical.xlsx"):
        covid_jax.analyze(tmp_path / "results", tmp_path / name, "icu", tmp_path / "other", covariates=["crp"])
        for table in ("joined.csv", "associations.csv"):
            assert read_csv(tmp_path / "other" / table) == read_csv(tmp_path / "out" / table)


def test_clinical_columns_win_and_stay_text(run_analysis, tmp_path):
    clinical = [{"patient": "1", "icu": "no", "age": 61, "ct_score": 9, "ward": "=1+1", "Name": "Doe"}]
    (row,) = run_analysis([make_scan_row("1", age=60, ct_score=8)], clinical, reader_score="ct_score")["joined"]
    assert row.items() >= {"age": "61", "scan_age": "60", "clinical_ct_score": "9", "ct_score": "8"}.items()
    assert row["ward"] == "'=1+1"
    assert "Name: Doe" not in (tmp_path / "out/report.html").read_text()


def test_second_analysis_replaces_the_first_but_no_other_file(run_analysis, tmp_path):
    run_analysis(*make_cohort(40))
    (tmp_path / "out/figures/mine.png").touch()
    assert "correlation" in run_analysis(*make_cohort(40), "stay_days")["associations"][0]
    assert not list(tmp_path.glob("out/*/odds_ratios.*"))
    assert (tmp_path / "out/figures/mine.png").exists()
    (tmp_path / "out/associations.csv").unlink()
    with pytest.raises(UserError, match="would be overwritten"):
        run_analysis(*make_cohort(40))


def test_predict_imports_no_statistics_library():
    program = "import sys, covid_jax; covid_jax.predict; sys.exit(bool({'pandas', 'statsmodels'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2]).returncode == 0
