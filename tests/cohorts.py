"""Invented cohorts for `analyze`: a summary.csv and a clinical table, without scans."""

import numpy as np

from covid_jax.cohort.table import SUMMARY_COLUMNS
from covid_jax.utils.filesystem import write_csv


def make_scan_row(patient, lesion_percent=10.0, **columns):
    row = dict.fromkeys(SUMMARY_COLUMNS) | {"case": f"ct_{patient}", "status": "done", "primary": True}
    return row | {"lesion_percent": lesion_percent, "patient": patient, "date": "2020-04-01"} | columns


def make_cohort(patient_count, seed=0):
    """Returns the rows of summary.csv and of a clinical file. `icu` and `stay_days` depend on involvement and age."""
    rng, scans, clinical = np.random.default_rng(seed), [], []
    for number in range(1, patient_count + 1):
        percent, age = round(100 * rng.beta(1.3, 4), 2), int(rng.integers(30, 90))
        lung_ml, consolidated, score = rng.normal(4500, 700), rng.beta(2, 5), min(round(2.3 * percent**0.5), 25)
        measures = {"lung_ml": lung_ml, "lesion_ml": lung_ml * percent / 100, "lung_mean_hu": rng.normal(-800, 30)}
        measures |= {"consolidation_percent": percent * consolidated}
        measures |= {"ground_glass_percent": percent * (1 - consolidated)}
        columns = {name: round(value, 2) for name, value in measures.items()} | {"ct_score": score}
        columns |= {"manufacturer": str(rng.choice(["GE", "Siemens"])), "slice_mm": rng.choice([0.625, 1.0, 5.0])}
        scans.append(make_scan_row(f"{number:03}", percent, **columns))
        risk = 0.06 * (percent - 28) + 0.03 * (age - 60)
        row = {"patient": number, "age": age, "sex": str(rng.choice(["F", "M"])), "crp": round(rng.lognormal(4, 1), 1)}
        row |= {"icu": "yes" if rng.logistic() < risk else "no", "stay_days": round(rng.lognormal(2 + risk / 4, 0.5))}
        clinical.append(row | {"reader": int(np.clip(score + rng.integers(-2, 4), 0, 25))})
    return scans, clinical


def write_cohort(directory, scans, clinical):
    """Returns the paths of the results directory and of the clinical file."""
    write_csv(directory / "results" / "summary.csv", scans)
    write_csv(directory / "clinical.csv", clinical)
    return directory / "results", directory / "clinical.csv"
