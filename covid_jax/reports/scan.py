"""The HTML report of one scan: its measurements, a slice viewer and a chart of lesion area by slice."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from covid_jax.ct.geometry import find_nearest_indices
from covid_jax.ct.intensity import LUNG_WINDOW_HU
from covid_jax.ct.scan import LEFT, RIGHT, Scan, Slices, Volume
from covid_jax.quantification.measures import MIN_INVOLVEMENT_PERCENT
from covid_jax.quantification.result import PredictionResult
from covid_jax.reports.rendering import compute_ticks, render_template
from covid_jax.reports.slice_views import SliceView, add_lobes, create_slice_view, create_thumbnail

MAX_AXIAL_VIEWS = 150  # keeps report.html to a few MB
REFORMAT_VIEW_COUNT = 10  # in each of the coronal and sagittal panes
VIEW_SIZE = 512  # pixels, on the longer side
MIN_CHART_RANGE = 0.2  # the area chart's y axis spans at least this fraction of the largest lung area
CASE_HEADER_PATTERN = re.compile(r'(?<=<nav id="case">).*?(?=</nav>)', re.DOTALL)
PlaneIndex = int | tuple[slice | np.ndarray | int, ...]  # selects an axial, coronal or sagittal plane of (z, y, x)


@dataclass(frozen=True)
class ViewerStack:
    """The images of one viewer pane. Results directories store these fields under their names."""

    views: list[SliceView]
    names: list[str]  # a caption for each view
    start: int  # index of the view that is shown first
    levels: Sequence[float] = ()  # position of each axial view: 0 at the lung apex, 1 at the base


def build_axial_stack(result: PredictionResult) -> ViewerStack:
    """Encodes the axial slices that the viewer shows, from head to feet."""
    scan, indices = result.scan, _select_axial_slices(result)
    pixel_aspect = scan.grid.spacing[1] / scan.grid.spacing[2] if isinstance(scan, Volume) else 1.0
    captions = _format_captions(scan)
    return ViewerStack(
        views=[_create_view(result, index, pixel_aspect) for index in indices],
        names=[captions[index] for index in indices],
        start=indices.index(find_key_slice(result)),
        levels=_compute_levels(result)[indices].tolist(),
    )


def render_scan_report(result: PredictionResult, axial_stack: ViewerStack | None = None) -> str:
    """Returns the report's HTML. Pass `axial_stack` from `build_axial_stack` to avoid encoding the slices twice."""
    scan, summary, explanation = result.scan, result.summary, result.explanation
    stacks, indices = {"axial": vars(axial_stack or build_axial_stack(result))}, _select_axial_slices(result)
    if isinstance(scan, Volume) and len(scan.hu) >= 3:
        # `positions` links the panes: where each view cuts the other two, as a fraction of their height or width.
        stacks["axial"] = stacks["axial"] | {"positions": _to_fractions(scan.grid.axial_offsets[indices], len(scan.hu))}
        for name, axis in {"coronal": 1, "sagittal": 2}.items():
            stack, positions = _build_reformatted_stack(result, scan, axis)
            stacks[name] = vars(stack) | {"positions": positions}
    explained_slices = [
        (indices.index(index), summary["slices"][index]["covid_probability"], create_slice_view(image))
        for index, image in (explanation.images if explanation else {}).items()
    ]
    unit, divisor = ("cm²", 100) if isinstance(scan, Volume) else ("pixels", 1)
    pixel_area = scan.grid.spacing[1:].prod() if isinstance(scan, Volume) else 1
    areas = np.array(summary["lesion_area_by_slice"]) / divisor
    min_range = max(MIN_CHART_RANGE * result.coverage.areas.max() * pixel_area, 1) / divisor
    bar_edges = [0, *((before + after + 1) / 2 for before, after in itertools.pairwise(indices)), len(areas)]
    return render_template(
        "scan.html",
        summary=summary,
        headline=format_headline(summary),
        is_clear=_is_clear(summary),
        has_effusion=any(mask.any() for mask in result.masks.get("effusion", ())),
        stacks=stacks,
        bars=list(zip(bar_edges, np.diff(bar_edges), areas[indices], strict=False)),
        ticks=compute_ticks(max(areas.max(), min_range)),
        unit=unit,
        explanation_caption=explanation and explanation.caption,
        explained_slices=explained_slices,
    )


def replace_case_header(html: str, header: str) -> str:
    """Returns the report `html` with `header`, from `render_case_header`. A report without that element is kept."""
    return CASE_HEADER_PATTERN.sub(lambda _: header, html, count=1)


def create_thumbnails(result: PredictionResult) -> list[str]:
    """Returns base64 JPEGs through the key slice: a coronal one (volumes only), then an axial one."""
    scan, lung, lesion, index = result.scan, result.masks["lung"], result.masks["lesion"], find_key_slice(result)
    planes: list[tuple[PlaneIndex, float]] = [(index, 1.0)]  # each with its pixel aspect
    if isinstance(scan, Volume):
        row = int(np.argmax(np.count_nonzero((lung if _is_clear(result.summary) else lesion)[index], axis=1)))
        dz, dy, dx = scan.grid.spacing
        planes = [(np.s_[:, row], dz / dx), (index, dy / dx)]
    return [
        create_thumbnail(_get_gray_plane(scan, plane), _get_plane(lung, plane), _get_plane(lesion, plane), aspect)
        for plane, aspect in planes
    ]


def _get_plane(slices: Slices, plane: PlaneIndex) -> np.ndarray:
    return np.asarray(slices)[plane] if isinstance(plane, tuple) else slices[plane]


def _get_gray_plane(scan: Scan, plane: PlaneIndex) -> np.ndarray:
    """Applies the lung window for display. One saturating pass is several times faster than the exact `window`."""
    hu, (low, high) = _get_plane(scan.hu, plane), LUNG_WINDOW_HU
    return cv2.addWeighted(hu, 255 / (high - low), hu, 0, -255 * low / (high - low), dtype=cv2.CV_8U)


def _is_clear(burden: Mapping[str, Any]) -> bool:
    """Returns True if the involvement of both lungs, a lung or a lobe is within what vessels and noise produce."""
    return (burden["lesion_percent"] or 0) < MIN_INVOLVEMENT_PERCENT


def format_headline(summary: Mapping[str, Any]) -> str:
    """Returns one sentence on the extent, type and laterality of the lesions."""
    if (percent := summary["lesion_percent"]) is None:
        return "No lung was found in this scan."
    region = "the lungs" if summary["severity"] else "the imaged lung"
    if _is_clear(summary):
        return f"No involvement of {region} was found."
    details = []
    if summary["ground_glass_percent"] is not None:
        fraction = summary["ground_glass_percent"] / percent
        dominant = "ground glass" if fraction > 2 / 3 else "consolidation" if fraction < 1 / 3 else None
        details.append(f"mostly as {dominant}" if dominant else "as ground glass and consolidation")
    regions = {side: summary[side] for side in ("left", "right")} | (summary["lobes"] or {})
    sides = {name.partition("_")[0] for name, burden in regions.items() if not _is_clear(burden)}
    left, right = "left" in sides, "right" in sides
    details.append("on both sides" if left and right else f"on the {'left' if left else 'right'}")
    return f"Lesions take up {percent:.1f}% of {region}, {' '.join(details)}."


def _format_captions(scan: Scan) -> list[str]:
    """Returns a caption for each slice that identifies it in the source, by file name or by number and position."""
    labels = [f"slice {index + 1} of {len(scan.hu)}" for index in range(len(scan.hu))]
    if not isinstance(scan, Volume):
        return [f"{label}: {path.name}" for label, path in zip(labels, scan.files, strict=False)] or labels
    number_format = "index {} (from 0)" if scan.numbering == "index" else f"{scan.numbering} {{}}"
    return [
        f"{label}: {number_format.format(number)}, at {position + 0:.1f} mm"  # + 0 turns -0.0 into 0.0
        for label, number, position in zip(labels, scan.slice_numbers, scan.grid.positions, strict=True)
    ]


def find_key_slice(result: PredictionResult) -> int:
    """Returns the index of the slice with the most lesion or, in clear lungs, of a wide one with the least."""
    lesion_areas, lung_areas = np.array(result.summary["lesion_area_by_slice"]), result.coverage.areas
    if not _is_clear(result.summary):
        return int(lesion_areas.argmax())
    if not lung_areas.any():
        return len(lung_areas) // 2
    return int(np.lexsort((-lung_areas, lesion_areas, lung_areas < 0.8 * lung_areas.max()))[0])


def _select_axial_slices(result: PredictionResult) -> list[int]:
    """Returns the sorted indices of about `MAX_AXIAL_VIEWS` slices, including the key slice and explained slices."""
    areas = np.array(result.summary["lesion_area_by_slice"])
    stride = math.ceil(len(areas) / MAX_AXIAL_VIEWS)
    # Each block contributes its largest lesion, so that subsampling hides none.
    peaks = [start + int(areas[start : start + stride].argmax()) for start in range(0, len(areas), stride)]
    return sorted({*peaks, find_key_slice(result), *(result.explanation.images if result.explanation else ())})


def _compute_levels(result: PredictionResult) -> np.ndarray:
    """Returns each slice's position, scaled to 0 at the lung apex and 1 at the base."""
    scan, lung_slices = result.scan, np.flatnonzero(result.coverage.areas)
    positions = scan.grid.positions if isinstance(scan, Volume) else np.arange(len(scan.hu))
    apex, base = positions[lung_slices[[0, -1]] if len(lung_slices) else [0, -1]]
    return ((positions - apex) / (base - apex or 1)).round(4)


def _to_fractions(indices: np.ndarray, length: int) -> list[float]:
    return ((indices + 0.5) / length).round(4).tolist()


def _create_view(result: PredictionResult, plane: PlaneIndex, pixel_aspect: float) -> SliceView:
    names = result.masks.keys() & {"lung", "lesion", "kinds", "effusion", "lobes"}
    masks = {name: _get_plane(result.masks[name], plane) for name in names}
    overlays: dict[str, np.ndarray] = {
        name: masks[name] > 0 for name in ("lung", "lesion", "effusion") if name in masks
    }
    if "kinds" in masks:
        overlays["consolidation"] = masks["kinds"] == 2
    view = create_slice_view(_get_gray_plane(result.scan, plane), overlays, VIEW_SIZE, pixel_aspect)
    if "lobes" in masks:
        add_lobes(view, masks["lobes"])
    return view


def _build_reformatted_stack(result: PredictionResult, scan: Volume, axis: int) -> tuple[ViewerStack, list[float]]:
    """Encodes planes through the lungs: coronal for `axis` 1, sagittal for 2. Also returns their positions, 0 to 1."""
    lung, spacing = np.asarray(result.masks["lung"]), scan.grid.spacing
    projection = np.max(lung[:: len(lung) // 20 + 1], axis=(0, 3 - axis))  # the side label at each index of `axis`
    candidates = np.flatnonzero(projection) if projection.any() else np.arange(len(projection))
    indices = candidates[((np.arange(REFORMAT_VIEW_COUNT) + 0.5) * len(candidates) / REFORMAT_VIEW_COUNT).astype(int)]
    # Nearest-neighbour resampling draws unevenly spaced slices at their true positions.
    slice_indices = find_nearest_indices(scan.grid.axial_offsets, np.arange(len(scan.hu)))
    views, names = [], []
    for number, index in enumerate(indices, start=1):
        plane = (slice_indices, index) if axis == 1 else (slice_indices, slice(None), index)
        views.append(_create_view(result, plane, spacing[0] / spacing[3 - axis]))
        side = {LEFT: "left lung, ", RIGHT: "right lung, "}.get(projection[index], "") if axis == 2 else ""
        distance = f"{(index - candidates[0]) * spacing[axis]:.0f} mm from the {'front' if axis == 1 else 'right'}"
        names.append(f"plane {number} of {len(indices)}: {side}{distance} of the lungs")
    if axis == 2:  # the central plane of those that show the most lobes
        label_counts = np.array([len(view.get("labels", ())) for view in views[: len(views) // 2]])
        start = int(np.median(np.flatnonzero(label_counts == label_counts.max())))
    elif _is_clear(result.summary):
        start = len(views) // 2
    else:
        start = int(np.argmax([np.count_nonzero(_get_plane(result.masks["lesion"], np.s_[:, row])) for row in indices]))
    return ViewerStack(views, names, start), _to_fractions(indices, len(projection))
