"""The record that a results directory stores for each case. Renaming a field requires a migration."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from covid_jax.cohort.options import CaseOptions
from covid_jax.ct.io.discovery import CASE_MARKER
from covid_jax.utils import filesystem

RECORD_FILENAME = CASE_MARKER
RECORD_FORMAT = 3
TableRow = dict[str, Any]  # column name -> number, string, boolean or None


@dataclass(frozen=True)
class CaseSource:
    """Describes a scan. All cases of one scan have the same source. See `privacy` for the keyed hashes."""

    stem: str  # the case's name, unless it collides with another
    input_path: str = ""  # as the user typed it
    relative_path: str = ""  # from `encode_relative_path`, so that it is independent of the working directory
    fingerprint: str = ""  # hash of the scan's content; empty if nothing could be read
    study_hash: str = ""  # keyed, and equal for the series of one DICOM study
    patient_hash: str = ""  # keyed, of the DICOM PatientID
    series_number: str = ""
    kernel: str = ""
    manufacturer: str = ""
    metadata: dict[str, str] = field(default_factory=dict)  # the columns from --ids and from a manifest
    has_ids: bool = False  # a call had --ids, so `metadata` may hold identifiers from the header
    is_superseded: bool = False  # a later call found another scan at its path


@dataclass(frozen=True)
class CaseRecord:
    """The outcome of one case, which is identified by `source.fingerprint`, `model_key` and any external lesion."""

    name: str
    source: CaseSource
    status: str = "done"  # or "failed" or "skipped"
    error: str = ""
    model_key: str = ""
    options: CaseOptions = field(default_factory=CaseOptions)
    classifier_path: str = ""  # of `options.classifier_id`, from `encode_relative_path`
    measurements: TableRow = field(default_factory=dict)  # unrounded
    warnings: list[str] = field(default_factory=list)  # only those that call for a review of the masks
    thumbnails: list[str] = field(default_factory=list)  # base64 JPEGs
    report_header: str = ""  # the HTML that `write_cohort_outputs` last inserted into report.html
    corrected: bool = False
    mask_names: list[str] = field(default_factory=list)  # the masks that were written, custom targets included
    written_hashes: dict[str, str] = field(default_factory=dict)  # of the generated files, by relative path
    measured_hashes: dict[str, str] = field(default_factory=dict)  # of the mask files behind `measurements`
    ignored_files: list[str] = field(default_factory=list)  # the user's mask files whose names match no mask
    sequence_number: int = 0  # order of creation, or of the last change of header overrides

    def save(self, path: Path) -> None:
        filesystem.write_json(path, {"format": RECORD_FORMAT} | asdict(self))


def hash_values(*values: object) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 of `values` as JSON. Records and file names store the result."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:16]


def format_model_key(model_id: str, threshold: float) -> str:
    """Returns a key that two cases share if their measurements are comparable."""
    return f"{model_id} at {threshold:.4g}"
