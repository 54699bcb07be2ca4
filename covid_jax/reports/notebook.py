"""A result in a notebook: its measurements as an HTML table, and a Matplotlib figure of a slice."""

from typing import TYPE_CHECKING

import numpy as np

from covid_jax.ct.intensity import window
from covid_jax.ct.scan import Volume
from covid_jax.errors import UserError
from covid_jax.quantification.result import PredictionResult
from covid_jax.reports.rendering import render_template
from covid_jax.reports.scan import find_key_slice, format_headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OVERLAY_COLOURS = {  # as in the report
    "Lungs": "#4db8ff",
    "Lesions": "#ff5a3c",
    "Ground glass": "#ff5a3c",
    "Consolidation": "#d93cff",
    "Pleural effusion": "#3c50dc",
}


def render_measurements(result: PredictionResult) -> str:
    """Returns an HTML fragment with the headline, the main measurements and the warnings."""
    return render_template("notebook.html", summary=result.summary, headline=format_headline(result.summary))


def plot_result(result: PredictionResult, slice_index: int | None = None) -> "Figure":
    """Draws the axial slice `slice_index`, counted from the head, with the masks. None selects the key slice."""
    from matplotlib import pyplot  # its backend is what makes a notebook display a Figure
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Patch

    scan, index = result.scan, find_key_slice(result) if slice_index is None else slice_index
    if not 0 <= index < len(scan.hu):
        raise UserError(f"slice_index is {index}, but must be from 0 to {len(scan.hu) - 1}.")
    masks = {name: mask[index] for name, mask in result.masks.items()}
    overlays = {"Lungs": masks["lung"] > 0}
    if "kinds" in masks:
        overlays |= {"Ground glass": masks["lesion"] > 0, "Consolidation": masks["kinds"] == 2}
    else:
        overlays["Lesions"] = masks["lesion"] > 0
    if "effusion" in masks and masks["effusion"].any():
        overlays["Pleural effusion"] = masks["effusion"] > 0
    rgba = np.zeros((*masks["lung"].shape, 4))
    for title, mask in overlays.items():
        rgba[mask] = to_rgba(OVERLAY_COLOURS[title], 0.15 if title == "Lungs" else 0.45)

    figure, axes = pyplot.subplots(figsize=(5, 5.8), gridspec_kw={"left": 0, "right": 1, "bottom": 0.06, "top": 0.92})
    pyplot.close(figure)  # otherwise a notebook displays it twice, and a loop over scans keeps every figure
    aspect = scan.grid.spacing[1] / scan.grid.spacing[2] if isinstance(scan, Volume) else 1
    axes.imshow(window(scan.hu[index]), cmap="gray", vmin=0, vmax=255, aspect=aspect)
    axes.imshow(rgba, aspect=aspect, interpolation="nearest")
    for side, x in {"R": 0.03, "L": 0.97}.items():
        axes.text(x, 0.5, side, color="#ffe066", weight="bold", ha="center", transform=axes.transAxes)
    title = f"{result.summary['case']}, slice {index + 1} of {len(scan.hu)}"
    axes.set_title(title, fontsize=10, wrap=True, parse_math=False)
    axes.set_axis_off()
    handles = [Patch(color=OVERLAY_COLOURS[title], label=title) for title in overlays]
    figure.legend(handles=handles, loc="lower center", ncols=4, frameon=False, fontsize=8, columnspacing=1)
    return figure
