"""Whether fine-tuning the bundled model on a few patients degrades it, and whether it adapts to an annotation style."""

import csv
from pathlib import Path

import cv2
import numpy as np

import covid_jax
from covid_jax.ct.io import image_files
from covid_jax.utils import filesystem

PATIENT_COUNTS = (3, 4, 6, 8, 10)
ERODED_PATIENT_COUNTS = (3, 6, 10)  # also run with eroded masks, which simulate a more conservative annotator
OVERRIDES = {"start_from": "bundled", "train.steps": 100, "train.validations": 2}


def measure_fine_tuning_gain(directory: Path, manifest: Path) -> None:
    """Prints the gain in Dice on the manifest's test patients, for each of `PATIENT_COUNTS` and mask variant."""
    covid_jax.tune_process()
    rows = list(csv.DictReader(manifest.read_text().splitlines()))
    for seed, count in enumerate(PATIENT_COUNTS):
        rng = np.random.default_rng(seed)
        patients = [
            patient
            for split in ("val", "train")  # validation patients first, since the model was not trained on them
            for patient in rng.permutation(sorted({row["patient"] for row in rows if row["split"] == split}))
        ]
        splits = {patient: "val" if index < count / 5 else "train" for index, patient in enumerate(patients[:count])}
        splits |= {row["patient"]: "test" for row in rows if row["split"] == "test"}
        sampled_rows = [row | {"split": splits[row["patient"]]} for row in rows if row["patient"] in splits]
        for variant in ["with lungs", "without lungs"] + ["eroded"] * (count in ERODED_PATIENT_COUNTS):
            dataset, workdir = directory / f"{count} {variant}", directory / f"run {count} {variant}"
            _write_dataset(dataset, manifest.parent, sampled_rows, variant)
            metrics = covid_jax.train("fast", workdir, OVERRIDES | {"data.source": dataset, "seed": seed})
            gain, interval = metrics["gain_over_start"], np.round(metrics["gain_over_start_interval"], 3)
            print(f"{count} patients, {variant}: Dice {metrics['dice']:.3f}, gain {gain:+.3f} {interval}", flush=True)


def _write_dataset(directory: Path, source_directory: Path, rows: list[dict[str, str]], variant: str) -> None:
    columns = ("image", "mask", "lung") if variant == "with lungs" else ("image", "mask")
    output_rows = []
    for index, row in enumerate(rows):
        paths = {column: row[column] and source_directory / row[column] for column in columns}
        if variant == "eroded":
            mask = cv2.erode(np.asarray(cv2.imread(str(paths["mask"]), cv2.IMREAD_GRAYSCALE)), np.ones((7, 7)))
            paths["mask"] = directory / f"{index}.png"
            filesystem.write_atomic(paths["mask"], image_files.encode_png(mask))
        output_rows.append(paths | {"patient": row["patient"], "split": row["split"]})
    filesystem.write_csv(directory / "manifest.csv", output_rows)
