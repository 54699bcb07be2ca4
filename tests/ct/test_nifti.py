import gzip
import itertools

import nibabel
import numpy as np
import pytest

from covid_jax.ct.geometry import HeaderOverrides
from covid_jax.ct.intensity import convert_grayscale_to_hu, quantize_hu, window
from covid_jax.ct.io import nifti
from covid_jax.ct.io.discovery import read_scan
from covid_jax.errors import UserError
from tests.builders import save_nifti


def test_window_matches_hand_computed_values():
    assert window(quantize_hu(np.array([-3024, -1024, -750, -250, 250, 3000]))).tolist() == [38, 38, 85, 170, 255, 255]


def test_quantized_hu_preserve_gray_levels():
    exact, gray = np.linspace(-1024, 400, 50_001, dtype=np.float32), np.arange(256, dtype=np.uint8)
    assert np.abs(quantize_hu(exact) - exact).max() < 1
    np.testing.assert_array_equal(window(quantize_hu(exact)), window(exact))
    np.testing.assert_array_equal(window(convert_grayscale_to_hu(gray)), gray)


def test_all_48_axis_orders_round_trip(chest_phantom, tmp_path):
    clean = nibabel.Nifti1Image(chest_phantom.hu[:, :100], chest_phantom.grid.affine @ np.diag([1, 1.3, 1, 1]))
    for axes, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        reoriented = clean.as_reoriented(np.column_stack([axes, signs]))
        nibabel.save(reoriented, tmp_path / "scan.nii")
        scan = read_scan(tmp_path / "scan.nii")
        np.testing.assert_array_equal(scan.hu, np.maximum(chest_phantom.hu[:, :100], -1024))
        np.testing.assert_allclose(scan.grid.spacing, [50, 1.3 * 360 / 128, 360 / 128], rtol=1e-6)
        nifti.write_volume(tmp_path / "back.nii.gz", scan.hu, scan.grid)
        written = nibabel.load(tmp_path / "back.nii.gz")
        np.testing.assert_array_equal(written.dataobj, reoriented.dataobj)
        np.testing.assert_allclose(written.affine, reoriented.affine, atol=1e-4)


def test_sheared_oblique_affine_is_preserved_and_sets_voxel_volume(chest_phantom, tmp_path):
    affine = np.array([[0, 0.2, -2, 5], [0.9, -3, -0.1, 6], [-4, 0, 0, 7], [0, 0, 0, 1]])
    scan = read_scan(save_nifti(tmp_path / "scan.nii", chest_phantom.hu, affine))
    assert scan.grid.mean_voxel_volume_ml == pytest.approx(4 * (3 * 2 + 0.2 * 0.1) / 1000)
    nifti.write_volume(tmp_path / "mask.nii.gz", scan.hu, scan.grid)
    np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii.gz").affine, affine, atol=1e-6)


@pytest.mark.parametrize("variant", ["scaled", "metres", "trailing axis", "capitals", "float", "windowed"])
def test_storage_variants_read_identically(variant, chest_phantom, tmp_path):
    values = {
        "scaled": (chest_phantom.hu + 1024) * 2,
        "trailing axis": chest_phantom.hu[..., None],
        "float": chest_phantom.hu.astype(float),
        "windowed": window(chest_phantom.hu),
    }
    affine = (
        np.diag([0.001] * 3 + [1]) @ chest_phantom.grid.affine if variant == "metres" else chest_phantom.grid.affine
    )
    image = nibabel.Nifti1Image(values.get(variant, chest_phantom.hu), affine)
    image.header.set_xyzt_units("meter" if variant == "metres" else "mm")
    image.header["descrip"] = b"Quixote"
    if variant == "scaled":
        image.header.set_slope_inter(0.5, -1024)
    path = tmp_path / ("SCAN.NII.GZ" if variant == "capitals" else "scan.nii.gz")
    path.write_bytes(gzip.compress(image.to_bytes()))
    scan = read_scan(path)
    np.testing.assert_array_equal(
        scan.hu, convert_grayscale_to_hu(window(chest_phantom.hu)) if variant == "windowed" else chest_phantom.hu
    )
    assert scan.calibrated == (variant != "windowed")
    assert scan.grid.mean_voxel_volume_ml == pytest.approx(50 * (360 / 128) ** 2 / 1000)

    nifti.write_volume(tmp_path / "mask.nii.gz", chest_phantom.lung, scan.grid)
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    assert mask.shape == image.shape
    assert mask.get_data_dtype() == np.uint8
    assert mask.header["descrip"] == b""
    np.testing.assert_array_equal(mask.get_fdata().reshape(chest_phantom.lung.shape), chest_phantom.lung)
    np.testing.assert_allclose(mask.affine, affine, rtol=1e-6)


@pytest.mark.parametrize("axes", [2, 3])
def test_single_slice_file_is_a_volume(axes, chest_phantom, tmp_path):
    image = chest_phantom.hu[3].T if axes == 2 else chest_phantom.hu[3].T[..., None]
    scan = read_scan(save_nifti(tmp_path / "one.nii", image, np.diag([-1, -1, 1, 1])))
    np.testing.assert_array_equal(scan.hu, np.maximum(chest_phantom.hu[3:4], -1024))


@pytest.mark.parametrize("padding", [-2000, -3024])
def test_padding_and_metal_do_not_change_windowed_image(padding, chest_phantom, tmp_path):
    clean, modified = chest_phantom.hu.copy(), chest_phantom.hu.copy()
    clean[:, :20], modified[:, :20] = -1024, padding
    clean[:, 88:92, 62:66], modified[:, 88:92, 62:66] = 500, 30000
    np.testing.assert_array_equal(
        window(read_scan(save_nifti(tmp_path / "scan.nii", modified, chest_phantom.grid.affine)).hu), window(clean)
    )


@pytest.mark.parametrize(
    ("slope", "intercept", "padded"), [(1, -1024, False), (1, -1024, True), (500, -400, False), (2048, -1024, False)]
)
def test_non_hu_values_error_names_range_and_to_hu(slope, intercept, padded, chest_phantom, tmp_path):
    hu = np.where(padded & (np.arange(128) < 8), -2000, chest_phantom.hu)
    path = save_nifti(tmp_path / "scan.nii", (hu - intercept) / slope, chest_phantom.grid.affine)
    with pytest.raises(UserError, match=r"values from .* to .*--to_hu"):
        read_scan(path)
    assert np.abs(read_scan(path, HeaderOverrides((slope, intercept))).hu - np.maximum(hu, -1024)).max() <= 1


def test_mri_is_rejected(tmp_path):
    with pytest.raises(UserError, match="neither"):
        read_scan(save_nifti(tmp_path / "mri.nii", np.random.default_rng(0).gamma(2, 150, (32, 32, 8))))


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz"])
def test_truncated_file_error_names_the_file(name, chest_phantom, tmp_path):
    path = save_nifti(tmp_path / name, chest_phantom.hu)
    path.write_bytes(path.read_bytes()[:20000])
    with pytest.raises(UserError, match=name):
        read_scan(path)


def test_oversized_header_is_rejected_before_allocation(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((8000, 8000, 8000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(UserError, match=r"8000 x 8000 x 8000\. The limit"):
        read_scan(tmp_path / "huge.nii")


def test_file_open_count_is_independent_of_depth(chest_phantom, tmp_path, monkeypatch):
    opened, original, counts = [], nibabel.openers.ImageOpener.__init__, []
    monkeypatch.setattr(
        nibabel.openers.ImageOpener, "__init__", lambda *args, **kwargs: opened.append(original(*args, **kwargs))
    )
    for repeats in (1, 20):
        path = save_nifti(tmp_path / f"{repeats}.nii.gz", np.tile(chest_phantom.hu, (repeats, 1, 1)).T)
        opened.clear()
        assert len(read_scan(path).hu) == 6 * repeats
        counts.append(len(opened))
    assert counts[0] == counts[1] > 0


def test_write_volume_stores_slope(chest_phantom, tmp_path):
    nifti.write_volume(tmp_path / "a.nii.gz", chest_phantom.lung, chest_phantom.grid, slope=0.5)
    written = nibabel.load(tmp_path / "a.nii.gz")
    assert written.get_data_dtype() == np.uint8
    np.testing.assert_array_equal(written.get_fdata(), chest_phantom.lung / 2)
