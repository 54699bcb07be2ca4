import hashlib
import http.server
import importlib.util
import threading
from unittest import mock

import numpy as np
import pytest
from tensorflow_datasets.core.utils import gcs_utils

from covid_jax.data.sources import download
from covid_jax.errors import UserError
from tests.builders import make_noise_image, make_rectangle_mask, run_cli, save_nifti, save_zip

SCAN_NAMES = ["coronacases_001", "coronacases_002", "radiopaedia_10_85902_1", "radiopaedia_10_85902_3"]


class ArchiveHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        offset = int(self.headers["Range"][len("bytes=") : -1]) if self.server.supports_ranges else 0
        self.server.served_offsets.append(offset)
        self.send_response(206 if self.server.supports_ranges else 200)
        body = self.server.archives[self.path[1:]]
        self.send_header("Content-Length", str(len(body) - offset))
        self.end_headers()
        self.wfile.write(body[offset : self.server.disconnect_at])


@pytest.fixture
def server(monkeypatch, tmp_path, tmp_path_factory):
    """A local server in place of the dataset's host. Any TFDS bucket lookup fails the test without connecting."""
    archives = {}
    for archive, make_volume in (
        ("COVID-19-CT-Seg_20cases.zip", lambda seed: make_noise_image(seed, (32, 32, 4))),
        ("Infection_Mask.zip", lambda _: np.dstack([make_rectangle_mask()] * 4)),
    ):
        scratch = tmp_path_factory.mktemp("archive")
        paths = [save_nifti(scratch / f"{name}.nii.gz", make_volume(seed)) for seed, name in enumerate(SCAN_NAMES)]
        archives[archive] = save_zip(scratch / archive, {path.name: path for path in paths}).read_bytes()
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in archives.items()}
    monkeypatch.setattr(download, "SHA256_BY_ARCHIVE", checksums)
    monkeypatch.setattr(gcs_utils, "gcs_path", mock.Mock(side_effect=AssertionError("TFDS bucket lookup")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("COVID_JAX_CACHE", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.archives, server.served_offsets, server.disconnect_at, server.supports_ranges = archives, [], None, True
        monkeypatch.setattr(download, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_an_interrupted_download_resumes_and_is_then_cached(supports_ranges, server, tmp_path):
    arguments = "inspect", "covid19_ct_seg", f"--out={tmp_path / 'out'}"
    server.disconnect_at, server.supports_ranges = 4000, supports_ranges
    assert "again to resume" in run_cli(*arguments)[1]
    server.disconnect_at = None
    for _ in range(2):
        succeeded, output = run_cli(*arguments)
        assert succeeded, output
        assert "3 patients and 16 slices" in output
    assert server.served_offsets == [0, 4000 * supports_ranges, 0]


def test_a_wrong_checksum_extracts_nothing_and_the_archive_is_downloaded_again(server, tmp_path):
    intact = server.archives["Infection_Mask.zip"]
    server.archives["Infection_Mask.zip"] = intact[:-1] + b"x"
    with pytest.raises(UserError, match=r"Infection_Mask\.zip has a wrong SHA-256 checksum"):
        download.download_covid19_ct_seg(tmp_path)
    assert not list(tmp_path.rglob("*.nii.gz"))
    server.archives["Infection_Mask.zip"] = intact
    assert len(list((download.download_covid19_ct_seg(tmp_path) / "Infection_Mask").iterdir())) == 4
    assert len(server.served_offsets) == 3


def test_manually_placed_archives_are_extracted_without_network_or_tensorflow(server, tmp_path):
    assert importlib.util.find_spec("tensorflow") is None
    for name, content in server.archives.items():
        (tmp_path / name).write_bytes(content)
    assert len(list(download.download_covid19_ct_seg(tmp_path).glob("*/*.nii.gz"))) == 8
    assert server.served_offsets == []
