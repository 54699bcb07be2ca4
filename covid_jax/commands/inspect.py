"""The `inspect` command: checks a data set before training."""

import logging
from typing import Any

from covid_jax.ct.scan import Scan, Slices
from covid_jax.data.inspection import inspect_cases
from covid_jax.data.sources import find_cases
from covid_jax.reports.inspection import format_statistics, render_inspection_report, summarise_inspection
from covid_jax.utils.filesystem import PathLike, to_absolute_path, write_atomic

log = logging.getLogger(__name__)


def inspect(
    source: PathLike,
    out: PathLike = "inspection",
    *,
    lesion_values: str | None = None,
    to_hu: str | None = None,
    orientation: str | None = None,
) -> dict[str, Any]:
    """Writes inspection.html into `out`, with a slice of each patient. The keywords are the config's `data.*`.

    Returns the statistics, the "notes", the errors that would stop training ("faults") and the path of the "report".
    """
    inspection = inspect_cases(find_cases(str(source), lesion_values, to_hu, orientation=orientation), _segment_lungs)
    log.info("\n".join(format_statistics(inspection) + inspection.notes))
    report_path = to_absolute_path(out) / "inspection.html"
    write_atomic(report_path, render_inspection_report(str(source), inspection))
    return summarise_inspection(inspection) | {"report": str(report_path)}


def _segment_lungs(scan: Scan) -> Slices:
    from covid_jax.inference.segmenter import segment_lungs  # imports JAX, which a source with lung masks does not need

    return segment_lungs(scan)
