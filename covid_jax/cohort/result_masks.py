"""Lists the lesion masks of a results directory for scoring. It only reads, so the directory may be read-only."""

import csv
from pathlib import Path

from covid_jax.cohort.corrections import find_generated_masks
from covid_jax.cohort.store import SUMMARY_TABLE
from covid_jax.cohort.table import SUPERSEDED_WARNING
from covid_jax.ct.io.discovery import RESULTS_MARKER, get_stem
from covid_jax.data.sources.pairing import MaskCandidate
from covid_jax.errors import translate_read_errors


def list_result_masks(directory: Path) -> list[MaskCandidate] | None:
    """Returns the masks behind the current rows of summary.csv, or None if `directory` is no results directory.

    A volume's mask is named after its case and after its input, since a case's name may have a prefix or a suffix.
    """
    if not (directory / RESULTS_MARKER).is_dir():
        return None
    candidates = []
    with translate_read_errors(table := directory / SUMMARY_TABLE, KeyError), table.open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            case, input_path = row["case"].removeprefix("'"), Path(row["input"].removeprefix("'"))
            if row["status"] != "done" or SUPERSEDED_WARNING in row["warnings"]:
                continue
            context, is_primary = input_path.parts or (case,), row["primary"].lower() == "true"
            for mask in find_generated_masks(directory / case, ["lesion"]).values():
                images = [(path.stem, path) for path in mask.glob("[!.]*.png")]
                masks = images or [(name, mask) for name in {case, get_stem(input_path)}]
                candidates += [MaskCandidate(name, path, context, is_primary) for name, path in masks]
    return candidates
