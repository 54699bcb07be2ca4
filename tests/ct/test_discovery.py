"""Scan discovery in directories and zip files, ITK formats, arrays and header overrides."""

import hashlib
import os
import shutil
import zipfile

import nibabel
import numpy as np
import pytest

from covid_jax.ct.geometry import HeaderOverrides
from covid_jax.ct.io import archives, nifti, raw
from covid_jax.ct.io.discovery import find_scans, read_scan
from covid_jax.ct.masks import read_mask
from covid_jax.errors import UserError
from tests.builders import save_dicom_series, save_itk, save_nifti, save_zip


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.hdr"])
def test_itk_formats_have_same_grid_as_dicom_series(name, zipped, chest_phantom, tmp_path):
    save_dicom_series(tmp_path / "series", chest_phantom.hu)
    directory = save_itk(tmp_path / "in" / name, chest_phantom.hu).parent
    source = save_zip(tmp_path / "in.zip", {path.name: path for path in directory.iterdir()}) if zipped else directory
    scan = read_scan(source)
    np.testing.assert_array_equal(scan.hu, chest_phantom.hu)
    np.testing.assert_allclose(scan.grid.axial_affine, read_scan(tmp_path / "series").grid.axial_affine, atol=1e-6)
    assert scan.numbering == "index"
    assert scan.slice_numbers == [5, 4, 3, 2, 1, 0]
    assert scan.grid.has_orientation


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_truncated_itk_file_error_names_the_file(name, chest_phantom, tmp_path):
    path = save_itk(tmp_path / name, chest_phantom.hu)
    path.write_bytes(path.read_bytes()[:20000])
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        read_scan(path)


def test_data_file_outside_header_directory_is_rejected(chest_phantom, tmp_path):
    path = save_itk(tmp_path / "a.mhd", chest_phantom.hu)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.mhd").write_text(path.read_text().replace("a.zraw", "../a.zraw"))
    with pytest.raises(UserError, match="not in its directory"):
        read_scan(tmp_path / "in")


def test_header_overrides_supply_missing_geometry(chest_phantom, tmp_path):
    nibabel.save(nibabel.AnalyzeImage(chest_phantom.hu.T, np.diag([2, 3, 5, 1])), tmp_path / "old.img")
    grid = read_scan(tmp_path / "old.img").grid
    assert not grid.has_orientation
    assert grid.has_spacing

    grid = read_scan(path := save_nifti(tmp_path / "a.nii", chest_phantom.hu.T)).grid
    assert not grid.has_orientation
    assert not grid.has_spacing
    scan = read_scan(path, HeaderOverrides.parse(orientation="lpi", spacing="2,3,5"))
    np.testing.assert_array_equal(scan.hu, chest_phantom.hu)
    assert scan.grid.has_orientation
    assert scan.grid.has_spacing
    assert scan.grid.spacing.tolist() == [5, 3, 2]
    # Masks keep the file's own geometry, so that a viewer overlays them correctly.
    nifti.write_volume(tmp_path / "mask.nii.gz", chest_phantom.lung, scan.grid)
    written = nibabel.load(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(written.affine, np.eye(4))
    np.testing.assert_array_equal(written.dataobj, chest_phantom.lung.T)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii.gz", scan).labels, chest_phantom.lung)


@pytest.mark.parametrize(
    "arguments",
    [{"to_hu": "1"}, {"to_hu": "nan,0"}, {"orientation": "LRS"}, {"orientation": "axial"}, {"spacing": "1,0,1"}],
)
def test_invalid_override_error_names_the_parameter(arguments):
    with pytest.raises(UserError, match=f"{next(iter(arguments))} is"):
        HeaderOverrides.parse(**arguments)


def test_slices_last_array_requires_orientation(chest_phantom):
    with pytest.raises(UserError, match="last axis"):
        raw.make_scan_from_array(chest_phantom.hu.T)
    scan = raw.make_scan_from_array(chest_phantom.hu.T, HeaderOverrides.parse(orientation="LPI"))
    np.testing.assert_array_equal(scan.hu, chest_phantom.hu)
    np.testing.assert_array_equal(scan.to_input_orientation(chest_phantom.lung), chest_phantom.lung.T)


def test_zip_is_read_as_directory_without_extraction_and_keeps_fingerprints(chest_phantom, tmp_path):
    slices, volume = (
        save_dicom_series(tmp_path / "in/p1", chest_phantom.hu),
        save_itk(tmp_path / "in/p2/ct.mhd", chest_phantom.hu + 1),
    )
    members = {f"../p1/x{path.name}": path for path in slices}
    members |= {f"p2\\{path.name}": path for path in volume.parent.iterdir()} | {"__MACOSX/p1/._0.dcm": volume}
    archive = save_zip(tmp_path / "zips/all.zip", members)
    before = sorted(tmp_path.rglob("*"))
    zipped, unzipped = find_scans([archive]), find_scans([tmp_path / "in"])
    assert [source.path for source in zipped] == [archive / "p1", archive / "p2/ct.mhd"]
    np.testing.assert_array_equal(
        [source.read(HeaderOverrides()).hu for source in zipped], [chest_phantom.hu, chest_phantom.hu + 1]
    )
    assert sorted(tmp_path.rglob("*")) == before
    fingerprints = [source.compute_fingerprint() for source in unzipped]
    assert [source.compute_fingerprint() for source in zipped] == fingerprints
    volume.with_suffix(".zraw").write_bytes(b"other voxels")
    assert unzipped[1].compute_fingerprint() not in fingerprints


def test_oversized_zip_is_rejected_before_extraction(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNCOMPRESSED_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.nii", bytes(2**20 + 1))
    with pytest.raises(UserError, match=r"a\.zip is .* uncompressed"):
        read_scan(tmp_path / "a.zip")


def test_unreadable_files_are_found_and_raise_on_read(chest_phantom, tmp_path):
    scan = save_nifti(tmp_path / "a.nii", chest_phantom.hu)
    for name in ("b.tar.gz", "c.zip", "d.npy", "e.img", "f.mha", "notes.txt"):
        (tmp_path / name).write_text("something")
    save_zip(tmp_path / "g.zip", {"report.txt": tmp_path / "notes.txt"})
    save_zip(tmp_path / "h.zip", {"inner.zip": tmp_path / "g.zip"})
    (tmp_path / "results/.covid_jax").mkdir(parents=True)
    (tmp_path / "results/case").mkdir()
    (tmp_path / "results/case/summary.json").write_text("{}")
    shutil.copy(scan, tmp_path / "results/case")
    sources = find_scans([tmp_path])
    assert [source.name for source in sources] == list("abcdefgh")
    for source in sources[1:]:
        with pytest.raises(UserError, match=source.path.name):
            source.read(HeaderOverrides())


@pytest.mark.parametrize("name", ["SCAN.NRRD", "SCAN.MHA", "Zoë 100%.mha", os.fsdecode(b"M\xfcller.nrrd")])
def test_itk_files_accept_any_file_name(name, chest_phantom, tmp_path):
    path = save_itk(tmp_path / f"a.{name.rpartition('.')[2].lower()}", chest_phantom.hu).rename(tmp_path / name)
    np.testing.assert_array_equal(read_scan(path).hu, chest_phantom.hu)


def test_walk_directory_is_depth_first_and_skips_hidden_entries_and_cycles(tmp_path):
    for name in ("a10", "a2/b", "a3", "leaf/c", ".hidden"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a2/cycle").symlink_to(tmp_path)
    save_zip(tmp_path / "z.zip", {"d/e": tmp_path / "a3"})
    paths = archives.walk_directory(tmp_path, lambda directory: directory.name != "leaf")
    assert [path.relative_to(tmp_path).as_posix() for path in paths] == ["a2/b", "a3", "a10", "leaf", "z.zip/d/e"]


def test_fingerprint_matches_its_stored_definition(tmp_path):
    (tmp_path / "a.nii").write_bytes(b"content")
    (source,) = find_scans([tmp_path])
    assert source.compute_fingerprint() == hashlib.sha256(hashlib.sha256(b"content").digest() + b"[]").hexdigest()
