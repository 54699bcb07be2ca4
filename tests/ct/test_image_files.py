import cv2
import numpy as np
import pytest
from PIL import Image

from covid_jax.ct.geometry import HeaderOverrides
from covid_jax.ct.intensity import window
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.scan import ImageStack
from covid_jax.errors import UserError
from tests.builders import make_noise_image, save_image


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "L"),
        ("a.PNG", "RGB"),
        ("a.png", "RGBA"),
        ("a.png", "P"),
        ("a.png", "LA"),
        ("a.tif", "RGB"),
        ("a.bmp", "L"),
    ],
)
def test_lossless_formats_read_identically(name, mode, tmp_path):
    gray = make_noise_image(0, (20, 31))
    scan = read_scan(save_image(tmp_path / name, gray, mode))
    np.testing.assert_array_equal(window(scan.hu[0]), gray)
    assert isinstance(scan, ImageStack)


def test_jpeg_and_16_bit_png_are_read(tmp_path):
    gray = make_noise_image(0)
    assert (
        np.abs(
            window(read_scan(save_image(tmp_path / "a.jpg", gray, "RGB", quality=100)).hu[0]) - gray.astype(int)
        ).max()
        <= 2
    )
    np.testing.assert_array_equal(window(read_scan(save_image(tmp_path / "a.png", gray * np.uint16(257))).hu[0]), gray)
    with pytest.raises(UserError, match="--to_hu"):
        read_scan(save_image(tmp_path / "b.png", gray * np.uint16(8)))


def test_image_directory_is_in_natural_order(tmp_path):
    for name in ("s10.png", "s2.png", "s1.png", "s1.tif"):
        save_image(tmp_path / name, make_noise_image(0))
    assert read_scan(tmp_path).get_slice_names() == ["s1.png", "s1.tif", "s2", "s10"]


def test_truncated_and_multi_page_files_are_rejected(tmp_path):
    path = save_image(tmp_path / "cut.png", make_noise_image(0))
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(UserError, match=r"cut\.png"):
        read_scan(path)
    with pytest.raises(UserError, match="several pages"):
        read_scan(
            save_image(
                tmp_path / "a.tif",
                make_noise_image(0),
                save_all=True,
                append_images=[Image.fromarray(make_noise_image(1))],
            )
        )


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_colour_keeps_its_bit_depth(name, chest_phantom, tmp_path):
    cv2.imwrite(str(tmp_path / name), np.dstack([(chest_phantom.hu[3] + 1024).astype(np.uint16)] * 3))
    np.testing.assert_array_equal(read_scan(tmp_path / name, HeaderOverrides((1, -1024))).hu[0], chest_phantom.hu[3])


def test_to_hu_applies_to_8_bit_images(tmp_path):
    scan = read_scan(save_image(tmp_path / "a.png", make_noise_image(0)), HeaderOverrides((8, -1000)))
    np.testing.assert_array_equal(scan.hu[0], make_noise_image(0) * np.int16(8) - 1000)
    assert scan.calibrated


def test_orientation_override_reorients_images_and_masks(tmp_path):
    upright = make_noise_image(0, (20, 31))
    scan = read_scan(save_image(tmp_path / "a.png", np.rot90(upright)), HeaderOverrides.parse(orientation="PRI"))
    np.testing.assert_array_equal(window(scan.hu[0]), upright)
    np.testing.assert_array_equal(scan.to_input_orientation([upright])[0], np.rot90(upright))


def test_images_with_spacing_form_a_volume(tmp_path):
    for number in range(3):
        save_image(tmp_path / f"{number}.png", make_noise_image(number))
    scan = read_scan(tmp_path, HeaderOverrides.parse(spacing="0.5,2,10"))
    np.testing.assert_array_equal(window(scan.hu), [make_noise_image(number) for number in range(3)])
    assert scan.grid.spacing.tolist() == [10, 2, 0.5]
