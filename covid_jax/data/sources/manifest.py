"""Reading a manifest: a table with a row for each scan, whose columns may have common aliases of their names."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

from covid_jax.ct.io import archives
from covid_jax.ct.io.discovery import has_supported_suffix
from covid_jax.data.case import SPLIT_ALIASES, DatasetCase
from covid_jax.errors import UserError, format_list, translate_read_errors
from covid_jax.utils.spreadsheet import Row, make_names_unique, read_table

COHORT_COLUMNS = ("image", "mask", "lung", "lobes", "kinds", "patient", "date")
DATASET_COLUMNS = ("image", "mask", "lung", "kinds", "label", "patient", "scan", "split", "source")

_FILE = r"(_?(path|file|file_?name|name|dir|folder))"
_ID = r"(_?(id|no|nr|num|number|code|uid))"
# The patterns of each column's name, by priority. A pattern is tried only if no column matches an earlier one.
# Abbreviations that are also clinical terms (PT, PID, GT, Seg) need a suffix. Ct is also a PCR cycle threshold.
COLUMN_PATTERNS = {
    "image": (
        "image",
        rf"(images?|img|ct_scan){_FILE}?|(ct|volume){_FILE}",
        rf"scan{_FILE}?|path|file_?(name|path)?",
        "ct|volume",
    ),
    "mask": (
        "mask",
        rf"((lesion|infection)_?)?((masks?|segmentation|annotation|ground_truth){_FILE}?|(seg|gt){_FILE})"
        r"|(lesion|infection)_?(seg|gt)|lesion_?(path|file)",
        r"label_?(path|file|map)",
    ),
    "lung": ("lung|lung_mask", rf"lungs?_?(mask|seg|segmentation|path|file){_FILE}?"),
    "lobes": ("lobes", rf"lobes?_?(mask|seg|segmentation|path|file){_FILE}?"),
    "kinds": ("kinds", rf"kinds_?(mask|path|file){_FILE}?"),
    "patient": (
        "patient|patient_?id",
        rf"(patient|subject|participant|person|subj){_ID}?|(pat|pt){_ID}|mrn",
        "(patient|subject)_?name",
    ),
    "date": ("date", "(study|scan|ct|exam|acquisition)_?date"),
    "label": ("label", "class(_?name)?|category|diagnosis"),
    "scan": ("scan|scan_id", rf"(case|study){_ID}|(series|volume)_?u?id"),
    "split": ("split", r"\w+_split|split_\w+|subset|partition|(cv_|k_?)?fold|is_(train|val|test)\w*|hold_?out"),
    "source": ("source",),
}
# Names that may or may not mean a column. In a dataset, their values decide.
AMBIGUOUS_MASK_NAMES = {"mask": ("label", "gt", "seg"), "lung": ("lungs",)}
AMBIGUOUS_PATIENT_NAMES = ("pid", "pt", "pat", "case", "study", "series")


@dataclass(frozen=True)
class ManifestRow:
    manifest: Path
    line: int  # 1-based
    cells: Mapping[str, str]  # by column; an empty cell is ""
    original_names: Mapping[str, str]  # each column's name as spelled in the file

    def resolve_path(self, column: str) -> Path | None:
        """Returns the path in `column`, or None. Both Unicode forms are tried, because macOS decomposes accents."""
        if not (cell := self.cells.get(column)):
            return None
        spellings = dict.fromkeys((cell, normalize("NFC", cell), normalize("NFD", cell)))
        with translate_read_errors(self.manifest):
            paths = [self.manifest.parent / Path(name.replace("\\", "/")).expanduser() for name in spellings]
            return next(filter(archives.exists, paths[:-1]), paths[-1])


def read_manifest(path: Path, target_names: Sequence[str]) -> list[DatasetCase]:
    """Returns a case for each row. A target's masks are in the column of its name, and the lesion's in `mask`."""
    mask_columns = {name: "mask" if name == "lesion" else name for name in target_names}
    rows = _infer_columns(read_manifest_rows(path, list(dict.fromkeys([*DATASET_COLUMNS, *mask_columns.values()]))))
    with translate_read_errors(path):
        missing = [
            f"{row.cells[column]} (line {row.line})"
            for row in rows
            for column in ("image", *mask_columns.values())
            if (file := row.resolve_path(column)) and not archives.exists(file)
        ]
    if missing:
        raise UserError(f"{path} lists files that do not exist: {format_list(missing)}. Paths are relative to it.")
    has_patients = any(row.cells.get("patient") for row in rows)
    if not has_patients and not any(row.cells.get("scan") for row in rows):
        _check_no_ambiguous_patient_column(rows)
    return [_parse_case(row, mask_columns, has_patients) for row in rows]


def read_manifest_rows(path: Path, columns: Sequence[str] = COHORT_COLUMNS) -> list[ManifestRow]:
    """Returns the non-empty rows. Aliases of `columns` get those names, and other columns keep their spelling."""
    table = read_table(path, _count_known_columns)
    if not _count_known_columns(table.header):
        raise UserError(
            f"{path} has no 'image' column. Save it as CSV UTF-8 or .xlsx, with a header of any of: "
            f"{', '.join(columns)}."
        )
    for row in table.rows:
        _check_no_quoted_rows(row, path)
    names = make_names_unique(_resolve_column_names(table.header, columns, path))
    original_names = dict(zip(names, table.header, strict=True))
    return [ManifestRow(path, row.line, dict(zip(names, row.cells, strict=True)), original_names) for row in table.rows]


def _check_no_quoted_rows(row: Row, path: Path) -> None:
    """Raises UserError if a cell's later lines name a file: two stray quotes turn the rows between them into a cell."""
    later_lines = "\n".join(cell.partition("\n")[2] for cell in row.cells)
    for name in re.findall(r"[^,;\t|\n]*\w[^,;\t|\n]*", later_lines):
        if os.path.exists(path.parent / name.strip().replace("\\", "/")):
            raise UserError(
                f'Line {row.line} of {path} opens a quote (") that is not closed before the row of {name.strip()}. '
                "Close it, or remove it."
            )


def _check_no_ambiguous_patient_column(rows: Sequence[ManifestRow]) -> None:
    """Raises UserError if a column may group `rows` by patient, because ignoring it could leak between splits."""
    for name in rows[0].cells if rows else ():
        values = [row.cells[name] for row in rows if row.cells[name]]
        if _normalize_name(name) in AMBIGUOUS_PATIENT_NAMES and len(set(values)) < len(values):
            raise UserError(
                f"{rows[0].manifest} has no 'patient' column, and values repeat in its column '{name}'. "
                "If those are patient ids, name the column 'patient'. Otherwise, add that column or rename this one."
            )


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.-]+", "_", name.strip().lower())


def find_column(header: Sequence[str], column: str) -> list[int]:
    """Returns the indices in `header` that match the first successful pattern of `column`."""
    names = [_normalize_name(name) if len(name) < 100 else "" for name in header]
    patterns = COLUMN_PATTERNS.get(column) or [re.escape(_normalize_name(column))]
    matches = ([index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns)
    return next(filter(None, matches), [])


def _count_known_columns(cells: Sequence[str]) -> int:
    """Returns the number of `COLUMN_PATTERNS` that `cells` match, or 0 if the image is not among them."""
    known = [column for column in COLUMN_PATTERNS if find_column(cells, column)]
    return len(known) if "image" in known else 0


def _resolve_column_names(header: Sequence[str], columns: Sequence[str], path: Path) -> list[str]:
    """Returns `header` with each alias of one of `columns` replaced by that name."""
    names, unclaimed = list(header), list(header)
    for column in columns:
        if len(indices := find_column(unclaimed, column)) > 1:
            raise UserError(
                f"{path} has two columns named {column} or an alias: {format_list(header[i] for i in indices)}. "
                f"Name only the intended one '{column}'."
            )
        for index in indices:
            names[index], unclaimed[index] = column, ""
    return names


def _infer_columns(rows: list[ManifestRow]) -> list[ManifestRow]:
    """Renames the columns whose role follows from their values and not from their names."""
    if not rows:
        return rows
    values = {name: [row.cells[name] for row in rows if row.cells[name]] for name in rows[0].cells}
    original_names, renames = {column: _normalize_name(name) for column, name in rows[0].original_names.items()}, {}
    file_columns = [name for name, cells in values.items() if cells and all(map(_is_file_name, cells))]
    for column, aliases in AMBIGUOUS_MASK_NAMES.items():
        matches = [name for name in file_columns if _normalize_name(name) in aliases]
        if column not in values and len(matches) == 1:
            renames[matches[0]] = column
    # An alias such as case_id with unique values groups nothing, and would only rename the patients.
    is_scan_alias = "scan" in values and not original_names["scan"].startswith("scan")
    if is_scan_alias and len(set(values["scan"])) == len(values["scan"]):
        renames["scan"] = ""
    splits = [name for name, cells in values.items() if cells and _is_split_column(original_names[name], cells)]
    if splits and "split" not in splits and (original_names.get("split") != "split" or not values["split"]):
        if len(splits) > 1:
            raise UserError(f"{rows[0].manifest} has splits in the columns {format_list(splits)}. Name one 'split'.")
        renames |= {"split": "", splits[0]: "split"}

    def rename_keys(by_column: Mapping[str, str]) -> dict[str, str]:
        return {renames.get(name, name): value for name, value in by_column.items()}

    return [replace(row, cells=rename_keys(row.cells), original_names=rename_keys(row.original_names)) for row in rows]


def _is_file_name(cell: str) -> bool:
    return has_supported_suffix(Path(cell)) or cell.lower().endswith(".dcm")


def _is_split_column(name: str, cells: Sequence[str]) -> bool:
    """Returns True if all `cells` are splits. One suffices under the `name` set, so that a typo is reported."""
    is_split = [cell.lower() in SPLIT_ALIASES for cell in cells]
    return any(is_split) if name == "set" else all(is_split)


def _parse_case(row: ManifestRow, mask_columns: Mapping[str, str], has_patients: bool) -> DatasetCase:
    cells, image = row.cells, row.resolve_path("image")
    if not image or (has_patients and not cells["patient"]):
        column = "patient" if image else "image"
        raise UserError(f"Line {row.line} of {row.manifest} has no {column}. Fill in the cell, or remove the line.")
    if (split := cells.get("split", "").lower()) and split not in SPLIT_ALIASES:
        raise UserError(
            f"Line {row.line} of {row.manifest} has '{cells['split']}' in the column '{row.original_names['split']}'. "
            "Use train, val or test, or rename the column if it does not contain splits."
        )
    return DatasetCase(
        name=cells["image"].replace("\\", "/"),
        image=image,
        patient=cells.get("patient") or cells.get("scan") or "",
        masks={name: file for name, column in mask_columns.items() if (file := row.resolve_path(column))},
        label=cells.get("label") or None,
        scan=cells.get("scan") or None,
        split=SPLIT_ALIASES.get(split),
        source=cells.get("source", ""),
    )
