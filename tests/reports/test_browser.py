"""Every page in Chromium. The tests share one browser and the pages of tests/reports/pages.py."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import covid_jax
from tests.builders import read_csv, save_dicom_series, save_nifti
from tests.chests import GROUND_GLASS_HU, SPACING, compute_lesion_percent, make_chest, save_axial_nifti
from tests.reports import pages
from tests.reports.pages import MARKUP_NAME

pytest_plugins = ["tests.chests"]
NAVIGATION_NUMBERS = itertools.count()  # make each URL new, since a reload would keep the page's history state
A4_CONTENT_WIDTH = 703  # pixels between the margins
# Returns the texts that are outside the window's width, are cut off by their box, or are smaller than 8 pt.
FIND_UNREADABLE_TEXT = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), texts = [];
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement;
    range.selectNode(node);
    const box = range.getBoundingClientRect(), cell = parent.closest("td, th, .table, .scroll, html");
    if (!node.data.trim() || !box.width || !parent.checkVisibility()) continue;
    const points = 0.75 * parseFloat(getComputedStyle(parent).fontSize) * (parent.getScreenCTM?.().a ?? 1);
    const right = Math.min(innerWidth, cell.getBoundingClientRect().right + 1);
    if (box.left < 0 || box.right > right || points < 8) texts.push(node.data);
  }
  return texts;
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, phantom_dataset):
    return pages.write_pages(tmp_path_factory.mktemp("site"), phantom_dataset)


@pytest.fixture(scope="module")
def tab():
    """One browser tab, and the list to which its script errors and its requests for resources are appended."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on(
            "request",
            lambda request: (
                request.url.startswith("data:") or request.is_navigation_request() or errors.append(request.url)
            ),
        )
        yield page, errors


@pytest.fixture
def open_page(tab):
    """Fails the test if a page has a script error, or requests any resource."""
    page, errors = tab
    errors.clear()
    page.set_viewport_size({"width": 1366, "height": 650})
    page.emulate_media(media="null")
    yield lambda path: (page.goto(f"{path.as_uri()}?{next(NAVIGATION_NUMBERS)}"), page)[1]
    assert errors == []


def predict_report(path, **options):
    (row,) = covid_jax.predict(path, path.parent / "out", **options)
    return path.parent / "out" / row["case"] / "report.html"


def get_caption(page, pane="axial"):
    return page.inner_text(f"#{pane} figcaption")


def get_zoom(page, pane="axial"):
    width = float(page.get_attribute(f"#{pane} svg", "viewBox").split()[2])
    return float(page.get_attribute(f"#{pane} image", "width")) / width


def read_rows(page, selector):
    return page.eval_on_selector_all(f"{selector} tr", "rows => rows.map(row => [...row.cells].map(c => c.innerText))")


def get_visible_cases(page):
    return page.locator(".case:visible").all_inner_texts()


@pytest.mark.parametrize("path", pages.PAGE_PATHS)
def test_page_is_readable_at_960_pixels_and_on_a4(open_page, site, path):
    page = open_page(site / path)
    for media, width in {"screen": 960, "print": A4_CONTENT_WIDTH}.items():
        page.set_viewport_size({"width": width, "height": 1000})
        page.emulate_media(media=media)
        for _ in range(3):  # resize observers run at the end of the frame after the change
            page.evaluate("() => new Promise(requestAnimationFrame)")
        assert page.evaluate(FIND_UNREADABLE_TEXT) == [], media
        assert page.evaluate("() => document.documentElement.scrollWidth") == width
    links = page.eval_on_selector_all("a", "links => links.map(link => decodeURIComponent(link.pathname))")
    assert [link for link in links if not Path(link).is_file()] == []


def test_scan_report_fits_the_viewport_and_prints_on_two_pages(open_page, site):
    page = open_page(site / "results" / MARKUP_NAME / "report.html")
    assert page.inner_text("h1") == f"Lung lesions: {MARKUP_NAME}"
    assert page.title() == f"Lung lesions: {MARKUP_NAME}"
    extent = f"{compute_lesion_percent(make_chest()):.1f}% of the lungs"
    assert page.inner_text("#headline") == f"Lesions take up {extent}, mostly as ground glass on both sides."
    assert re.match(r"Estimated range between readers: .* No reader saw this scan", page.inner_text("#reader-range"))
    for text in ("Research use only", "stand-in", "estimated"):
        assert text in page.inner_text("body")
    assert page.locator("#axial .side").all_inner_texts() == ["R", "L"]
    for selector in ("#measurements", "#axial", "#coronal", "#sagittal"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] <= 650
    page.emulate_media(media="print")
    assert page.locator(".key:visible").all_inner_texts() == ["Ground glass", "Consolidation", "Lungs", "Lobes"]
    assert page.locator("input:visible, button:visible").count() == 0
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) in (1, 2)


def test_viewer_grows_with_the_window_pans_by_keyboard_and_links_its_panes(open_page, site):
    page = open_page(site / "results/visit_2/report.html")
    page.set_viewport_size({"width": 1920, "height": 1080})
    assert page.locator("#axial svg").bounding_box()["height"] > 800
    assert sorted(page.locator("#sagittal .labels text").all_text_contents()) == ["RLL", "RML", "RUL"]
    assert page.get_attribute("#sagittal .fissures", "d")
    assert page.locator("#sagittal .side").all_inner_texts() == ["A", "P"]
    assert page.locator("#axial .labels text").count() > 0
    assert re.search(r"\d+ mm from the front of the lungs", get_caption(page, "coronal"))

    # The centre of the left lung, in the eighth of 20 slices.
    point = page.eval_on_selector(
        "#coronal svg",
        """svg => new DOMPoint(svg.viewBox.baseVal.width * 43 / 60, svg.viewBox.baseVal.height * 7.5 / 20)
          .matrixTransform(svg.getScreenCTM()).toJSON()""",
    )
    page.mouse.click(point["x"], point["y"])
    assert get_caption(page).startswith("slice 8 ")
    assert "left lung" in get_caption(page, "sagittal")
    assert float(page.get_attribute("#axial .crosshair", "x1")) == pytest.approx(512 * 43 / 60, abs=512 / 120 + 0.1)

    page.focus("#axial .frame")
    for key in ("+", "+", "Shift+ArrowRight", "f"):
        page.keyboard.press(key)
    left, _, width, _ = map(float, page.get_attribute("#axial svg", "viewBox").split())
    assert left + width / 2 == pytest.approx(256 + 0.1 * width)
    assert get_caption(page).startswith("slice 8 ")
    assert page.locator("#axial").bounding_box()["width"] == 1920
    page.keyboard.press("Escape")
    assert page.locator("#axial").bounding_box()["width"] < 1920


def test_scan_report_shows_its_row_and_links(open_page, site):
    page = open_page(site / "results/visit_3/report.html")
    header = page.inner_text("#case")
    for text in (f"Patient {MARKUP_NAME}", "Date 2020-03-20", "visit_3.nii", "outlying", "unusually high"):
        assert text in header
    page.click("#case >> text=Follow-up")
    assert page.inner_text("h1") == f"Follow-up: {MARKUP_NAME}"
    page = open_page(site / "results/cut/report.html")
    assert page.inner_text("#case .badge") == "doubtful"
    assert "Patient" not in page.inner_text("#case")
    assert open_page(site / "results/edited/report.html").inner_text("#headline .badge") == "corrected"


def test_keys_and_wheel_act_on_the_focused_pane_and_back_restores_the_view(open_page, site):
    report = site / "results/visit_2/report.html"
    page = open_page(report)
    axial, coronal = get_caption(page), get_caption(page, "coronal")
    page.hover("#axial svg")
    page.mouse.wheel(0, 40)
    page.wait_for_function("() => scrollY > 0")
    page.keyboard.press("ArrowDown")
    page.wait_for_function("() => scrollY > 60")
    assert get_caption(page) == axial

    page.focus("#axial .frame")
    for key in ("PageUp", "PageUp", "ArrowDown", "+", "l"):
        page.keyboard.press(key)
    page.mouse.wheel(0, 40)
    page.wait_for_function("() => state.axial.index == 2")
    for _ in range(2):
        assert get_caption(page).startswith("slice 3 ")
        assert page.input_value("#axial input") == "2"
        assert get_caption(page, "coronal") == coronal
        assert get_zoom(page) == pytest.approx(1.5)
        assert get_zoom(page, "coronal") == pytest.approx(1)
        assert not page.is_checked("#show-lung")
        assert not page.is_visible("#axial .lung")
        page.goto((report.parents[1] / "index.html").as_uri())
        page.go_back()


@pytest.mark.parametrize("kind", ["nifti", "feet first"])
def test_caption_identifies_the_source_slice(open_page, segmented_volumes, tmp_path, kind):
    """Both sources count from the feet. One slice has a lesion: the seventh from the head, 90 mm below the first."""
    hu = make_chest(0)
    hu[6, 20:28, 12:20] = GROUND_GLASS_HU
    if kind == "nifti":
        affine = np.diag([-6.0, -6, 15, 1])
        affine[2, 3] = -285
        path, expected = save_nifti(tmp_path / "a.nii", hu[::-1].T, affine), "index 13 (from 0)"
    else:
        path, expected, numbers = tmp_path / "a", "instance 114", iter(range(120, 100, -1))
        save_dicom_series(
            path, hu, SPACING, flip=(-1, 1), edit=lambda file: file.update({"InstanceNumber": next(numbers)})
        )
    assert get_caption(open_page(predict_report(path))) == f"slice 7 of 20: {expected}, at -90.0 mm"


def test_each_bar_opens_its_slice_and_subsampling_keeps_lesions(open_page, segmented_volumes, tmp_path, monkeypatch):
    monkeypatch.setattr("covid_jax.reports.scan.MAX_AXIAL_VIEWS", 5)
    hu = make_chest(0)
    hu[5, 20:28, 12:20] = hu[14, 20:26, 12:20] = GROUND_GLASS_HU
    page, opened = open_page(predict_report(save_axial_nifti(tmp_path / "a.nii", hu))), []
    for bar in page.locator("#areas .bar").all():
        page.locator("#areas").scroll_into_view_if_needed()
        x, y, height = bar.evaluate("bar => (box => [box.x + 1, box.y, box.height])(bar.getBoundingClientRect())")
        page.mouse.click(x, y)
        opened.append((int(get_caption(page).split()[1]), height > 0))
    assert opened == [(1, False), (6, True), (9, False), (15, True), (17, False)]


def test_healthy_chest_agrees_in_sentence_band_score_lobes_and_chart(open_page, site):
    summary = json.loads((site / "results/healthy/summary.json").read_text())
    assert max(lobe["lesion_percent"] for lobe in summary["lobes"].values()) > 0.5 > summary["lesion_percent"]
    page = open_page(site / "results/healthy/report.html")
    assert page.inner_text("#headline") == "No involvement of the lungs was found."
    measurements = dict(read_rows(page, "#measurements"))
    assert measurements["Severity band MosMed"] == "none"
    assert measurements["CT score"] == "0 of 25"
    assert page.get_attribute("#axial .lesion", "d") == ""
    assert page.get_attribute("#axial .lung", "d")
    assert page.locator("#lobes g text").all_text_contents() == ["clear"] * 5
    assert page.eval_on_selector("#areas .bar", "bar => getComputedStyle(bar).fill") == "rgb(91, 102, 117)"


def test_cohort_index_sorts_filters_and_prints_its_filter(open_page, site):
    page = open_page(site / "results/index.html")
    assert get_visible_cases(page)[:3] == ["lost", "cut", "visit_3"]
    assert get_visible_cases(page)[-1] == "z_copy"
    expected = "11 cases, 1 of them skipped. Look first at: 1 failed, 1 doubtful, 1 outlying."
    assert page.inner_text("#headline") == expected
    assert "9 primary scans" in page.inner_text(".histogram")
    page.wait_for_function("() => document.images.length == 18 && document.images[0].naturalWidth")
    page.click("th >> text=Involved")
    assert get_visible_cases(page)[0] == "visit_3"
    assert get_visible_cases(page)[-3:] == ["healthy", "lost", "z_copy"]
    page.fill("#filter", "site=north")
    assert get_visible_cases(page) == ["visit_2"]
    page.fill("#filter", "North")
    page.click("a.case")
    assert page.title() == "Lung lesions: visit_3"
    page.go_back()
    assert get_visible_cases(page) == ["visit_3", "visit_2"]
    page.emulate_media(media="print")
    assert page.inner_text("#filter-status").startswith("The filter “North” shows 2 of 11 cases.")


def test_classifier_probability_is_a_sortable_column(open_page, site):
    page = open_page(site / "classified/index.html")
    page.click("th >> text=COVID-19")
    rows = read_csv(site / "classified/summary.csv")
    expected = sorted((f"{float(row['covid_probability']):.2f}" for row in rows), reverse=True)
    assert [cells[-1] for cells in read_rows(page, "#cases tbody")] == expected


def test_follow_up_shows_three_visits_with_sides_and_lobes(open_page, site):
    page = open_page(site / "results/follow_up/visit_1.html")
    assert re.fullmatch(r"In 12 days, .*: an increase\. It was .* of 3 scans\.", page.inner_text("#headline"))
    assert page.locator("#timeline circle").count() == 3
    summary = json.loads((site / "results/visit_3/summary.json").read_text())
    header, *_, last = read_rows(page, "#regions")
    cells, lobe = dict(zip(header, last, strict=True)), summary["lobes"]["right_middle"]
    assert cells["Left lung"] == f"{summary['left']['lesion_percent']:.1f}%"
    assert cells["Right middle lobe"] == f"{lobe['lesion_percent']:.1f}% ({lobe['score']})"
    initial_caption = get_caption(page, "after")
    page.click("#before svg")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("+")
    assert get_caption(page, "before") == get_caption(page, "after")
    assert get_caption(page, "after") != initial_caption
    assert get_zoom(page, "after") == pytest.approx(1.5)
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) == 1


def test_scores_give_each_rows_patients_and_state_ties(open_page, site):
    page = open_page(site / "tied/report.html")
    patient_counts = {metric: count for metric, count, _ in read_rows(page, "#scores")}
    assert patient_counts["Dice"] == "2"  # of three test patients, one is healthy
    assert page.locator("figure:has(.slice)").count() == 1
    assert page.inner_text("figure:has(.slice)").startswith("All 2 patients with a lesion are tied")
    width = page.locator(".slice").bounding_box()["width"]
    page.click(".slice")
    assert page.locator(".slice").bounding_box()["width"] > 1.4 * width


def test_patients_table_sorts_all_its_parts_and_is_exported(open_page, site):
    page = open_page(site / "tied/report.html")
    for _ in range(2):
        page.click("#patients th >> text=True lesion")
    rows = sorted(read_csv(site / "tied/patients.csv"), key=lambda row: -float(row["true_lesion_percent"]))
    expected = [row["patient"] for row in rows] * page.locator("#patients table").count()
    assert page.locator("#patients td:first-child").all_inner_texts() == expected
    assert len(read_csv(site / "tied/tables/patients.csv")) == 3


def test_comparison_names_the_winner_and_captions_state_only_what_ran(open_page, site):
    text = open_page(site / "comparison/report.html").inner_text("main")
    assert "unet is better than every other experiment." in text
    assert "first; second are tied for the highest Dice." in text
    ranking, tied_ranking = ((site / f"comparison/tables/set{number}_ranking.md").read_text() for number in (1, 2))
    assert "Runs are averaged over seeds. Threshold: 0.3 to 0.4 for unet; 0.5 for" in ranking
    assert re.search(r"\| unet +\| +7 \|", ranking)  # 16 patients, of whom 7 have a lesion
    assert "averaged" not in tied_ranking


def test_inspection_states_no_errors_and_the_masks_of_each_kind(open_page, site):
    text = open_page(site / "inspection/inspection.html").inner_text("main")
    assert "No errors were found." in text
    assert "Patients with each kind of mask: lesion 15, lung 15," in text


def test_run_report_shows_charts_overlays_and_patients(open_page, tiny_run):
    page = open_page(tiny_run / "report.html")
    assert page.eval_on_selector_all("img", "elements => elements.map(image => image.naturalWidth > 0)") == [True] * 4
    assert page.locator("svg.slice .truth").count() == 2  # one of the three patients is healthy
    assert [cells[0] for cells in read_rows(page, "#patients tbody")[:3]] == ["phantom_12", "phantom_13", "phantom_14"]
    assert ", threshold 0." in (tiny_run / "tables/scores.tex").read_text()
