from datetime import date

import pytest

import covid_jax
from covid_jax.cohort.dates import parse_dates
from tests.builders import read_csv
from tests.chests import compute_lesion_percent, make_chest, save_chest

pytest_plugins = ["tests.chests"]


def test_consecutive_scans_with_the_same_model_are_compared(tmp_path, segmented_volumes):
    cells = {70: "p1,2020-03-11", 30: "p1,2020-02-27", 69: "p1,20200410", 40: "p2,2020-03-01", 50: "p1,n/a"}
    for radius in (*cells, 20):
        save_chest(tmp_path / f"{radius}.nii", radius)
    lines = ["image,patient,date", *(f"{radius}.nii,{text}" for radius, text in cells.items())]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    (tmp_path / "b.csv").write_text("image,patient,date\n20.nii,p2,2020-04-01")
    covid_jax.predict(tmp_path / "a.csv", tmp_path / "out")
    covid_jax.predict(tmp_path / "b.csv", tmp_path / "out", model="other")
    rows = read_csv(tmp_path / "out/follow_up.csv")
    assert [row["patient"] for row in rows] == ["p1", "p1"]
    assert [row["case_before"] for row in rows] == ["30", "70"]
    assert [row["case"] for row in rows] == ["70", "69"]
    assert [row["days"] for row in rows] == ["13", "30"]
    assert [row["change"] for row in rows] == ["increase", "within repeatability"]
    expected_change = compute_lesion_percent(make_chest(70)) - compute_lesion_percent(make_chest(30))
    assert float(rows[0]["lesion_percent_change"]) == pytest.approx(expected_change, abs=0.01)
    assert [path.name for path in (tmp_path / "out/follow_up").iterdir()] == ["30.html"]
    assert "ambiguous date: 50 (" in (tmp_path / "out/index.html").read_text()


@pytest.mark.parametrize(
    "texts",
    [
        *(["2020-04-03"], ["20200403"], ["2020-04-03T10:00"], ["2020-04-03 00:00:00"], ["3.4.2020"], ["03-Apr-20"]),
        *(["03/04/2020", "25/04/2020"], ["4/3/20 0:00", "4/25/20"], ["April 3, 2020"], ["03APR2020"]),
        *(["2020-04-03", "25/04/2020"], ["3.4.2020", "04/25/2020"], ["2020-04-03T23:30:00.5-05:00"]),
        *(["2020. 4. 3."], ["43924"], ["43924.6"], ["2020年4月3日"], ["20-04-03", "99-05-30"]),
    ],
)
def test_spreadsheet_date_formats_are_parsed(texts):
    assert parse_dates(texts)[texts[0]] == date(2020, 4, 3)


@pytest.mark.parametrize(
    "texts",
    [
        *(["03/04/2020", "2020-05-01"], ["spring", "03/25/2020"], ["03/04/2020", "25/04/2020", "04/25/2020"]),
        *(["2020-04"], ["April 3"], ["Friday"], ["10:30"], ["030420"], ["439"], ["04.25.2020"], ["1900-01-01"]),
        *(["20-03-25"], ["20-03-25", "25/04/2020"], ["25.03.20"], ["2020-25-03"], ["9999-12-31"]),
    ],
)
def test_ambiguous_or_incomplete_date_is_not_guessed(texts):
    assert parse_dates(texts).keys() == set(texts[1:])
