"""Report contents that need no browser, and a result in a notebook."""

import json
import re

import numpy as np
import pytest
from flax import linen as nn

import covid_jax
from covid_jax.errors import UserError
from covid_jax.inference.explanations import IMAGE_SIZE, create_explainer
from tests.builders import save_dicom_series
from tests.chests import GROUND_GLASS_HU, SPACING, compute_lesion_percent, make_chest, save_axial_nifti

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes")


def test_report_header_follows_the_table_without_recomputing(tmp_path, segmented_volumes):
    save_dicom_series(tmp_path / "a", make_chest(), SPACING, edit=lambda file: file.update({"PatientID": "ID4711"}))
    report = tmp_path / "out/a/report.html"
    covid_jax.predict(tmp_path / "a", tmp_path / "out")
    assert "ID4711" not in report.read_text()
    covid_jax.predict(tmp_path / "a", tmp_path / "out", ids=True)
    assert "ID4711" in report.read_text()

    (tmp_path / "list.csv").write_text("image,patient\na,ID0815\n")
    covid_jax.predict(tmp_path / "list.csv", tmp_path / "out")
    assert re.findall(r"</span> (ID\d+)", report.read_text()) == ["ID0815"]
    assert len(segmented_volumes) == 1
    covid_jax.predict(tmp_path / "list.csv", tmp_path / "out", redo=True)
    assert re.findall(r"</span> (ID\d+)", report.read_text()) == ["ID0815"]
    assert not list(tmp_path.rglob("*_edited*"))

    report.write_text(edited := report.read_text().replace("ID0815", "anonymous"))
    (tmp_path / "list.csv").write_text("image,patient\na,ID42\n")
    covid_jax.predict(tmp_path / "list.csv", tmp_path / "out")
    assert report.read_text() == edited


def test_cohort_page_rounds_once(tmp_path):
    hu = make_chest(0)
    lung_indices = np.flatnonzero(hu == hu[10, 24, 16])
    percents = {count: 100 * count / len(lung_indices) for count in range(200, 600)}
    count = next(count for count, percent in percents.items() if f"{percent:.1f}" != f"{round(percent, 2):.1f}")
    hu.flat[lung_indices[:count]] = GROUND_GLASS_HU
    covid_jax.predict(save_axial_nifti(tmp_path / "a.nii", hu), tmp_path / "out")
    assert json.loads((tmp_path / "out/a/summary.json").read_text())["lesion_percent"] == pytest.approx(percents[count])
    cell = re.search(r'<td data-value="[\d.]+">(.*?)</td>', (tmp_path / "out/index.html").read_text())[1]
    assert cell == f"{percents[count]:.1f}"


@pytest.mark.parametrize("channels", [("image",), ("image", "mask")])
def test_explanation_shows_exactly_the_input_channels(channels):
    class ConstantNetwork(nn.Module):
        def __call__(self, inputs, train):
            return 0 * inputs.sum(axis=(1, 2))

    inputs = np.full((8, 8, len(channels)), [0.5, 1][: len(channels)], np.float32)
    caption, render_explanation = create_explainer(ConstantNetwork(), channels)
    np.testing.assert_array_equal(
        render_explanation({}, inputs)[0, :, 0], np.repeat([127, 255][: len(channels)], IMAGE_SIZE)
    )
    assert ("lesion mask" in caption) == ("mask" in channels)


def test_result_has_an_image_a_plot_and_short_representations():
    hu = make_chest()[::-1].T
    result = covid_jax.load_model()(hu, spacing=SPACING[::-1], orientation="LPS")
    np.testing.assert_array_equal(result.image, hu)
    assert result.image.shape == result.lesion.shape
    percent = f"{compute_lesion_percent(hu):.1f}"
    assert re.fullmatch(rf"PredictionResult\(case='\w+', lesion_percent={percent}, .{{,60}}\)", repr(result))
    result.summary["case"] = "<b>$"
    assert "&lt;b&gt;$" in result._repr_html_()
    assert f">{percent}</td>" in result._repr_html_()

    overlay = result.plot(7).axes[0].images[1].get_array()
    np.testing.assert_array_equal(overlay[..., 0] == 1, make_chest()[7] == GROUND_GLASS_HU)
    with pytest.raises(UserError, match="from 0 to 19"):
        result.plot(20)
