"""The TFDS builder of COVID-19-CT-Seg (Ma Jun et al., doi 10.5281/zenodo.3757476, CC BY-NC-SA).

TFDS verifies the archives, extracts them and commits the versioned result atomically. Its downloader cannot resume, so
the archives are first fetched into its manual directory. They are extracted with `iter_archive`, because
`DownloadManager.extract` requires TensorFlow.
"""

import http.client
import io
import shutil
import urllib.request
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NoReturn

import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import checksums, download_manager
from tqdm import tqdm

from covid_jax.errors import UserError, format_error
from covid_jax.utils.filesystem import create_directory_lock, write_atomic

BASE_URL = "https://zenodo.org/records/3757476/files"
SHA256_BY_ARCHIVE = {
    "COVID-19-CT-Seg_20cases.zip": "a5060480eff9315b069b086312dac4872777901fb80d268a5a83edd9f4e7b440",
    "Infection_Mask.zip": "87901c73fdd2230260e61d2dbc57bf56026efc28264006b8ea2bf411453c1694",
    "Lung_Mask.zip": "f060b0d0299939a6d95ddefdbfa281de1a779c4d230a5adbd32414711d6d8187",
}


def download_covid19_ct_seg(directory: Path) -> Path:
    """Returns the extracted dataset, building it in `directory` on first use. Archives already there are reused."""
    with create_directory_lock(directory):
        builder = Covid19CtSeg(data_dir=directory)
        if not builder.is_prepared():
            for name in SHA256_BY_ARCHIVE:
                if not (directory / name).exists():
                    _download_resumably(f"{BASE_URL}/{name}", directory / name)
            config = tfds.download.DownloadConfig(manual_dir=directory, try_download_gcs=False)
            # TFDS would print download progress, with wrong sizes, for archives that are already on disk.
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                builder.download_and_prepare(download_config=config)
    return Path(builder.data_dir)


class _OfflineDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Skips the request to the public TFDS bucket."""


class Covid19CtSeg(tfds.core.DatasetBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Prepares a directory of NIfTI files for each archive, so that they are read like any other scans."""

    VERSION = tfds.core.Version("1.0.0")

    @property
    def url_infos(self) -> dict[str, checksums.UrlInfo]:
        # TFDS also compares sizes. The SHA-256 implies them, so they are taken from the files.
        return {
            f"{BASE_URL}/{name}": checksums.UrlInfo((self.data_dir_root / name).stat().length, sha256, name)
            for name, sha256 in SHA256_BY_ARCHIVE.items()
        }

    def _info(self) -> tfds.core.DatasetInfo:
        return _OfflineDatasetInfo(builder=self, homepage="https://doi.org/10.5281/zenodo.3757476")

    def _download_and_prepare(self, dl_manager: tfds.download.DownloadManager, download_config: object = None) -> None:
        for name in SHA256_BY_ARCHIVE:
            try:
                archive = dl_manager.download(f"{BASE_URL}/{name}")
            except download_manager.NonMatchingChecksumError as error:
                renamed = (self.data_dir_root / name).replace(self.data_dir_root / f"{name}.damaged")
                raise UserError(
                    f"{name} has a wrong SHA-256 checksum and was moved to {renamed}. Run the command again."
                ) from error
            with open(archive, "rb") as file:
                for member, content in tfds.download.iter_archive(file, tfds.download.ExtractMethod.ZIP):
                    write_atomic(self.data_path / archive.stem / member, content.read())

    def _as_dataset(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("The dataset consists of NIfTI files. Read it with `read_layout`.")


def _download_resumably(url: str, path: Path) -> None:
    """Downloads `url` to `path`, continuing an interrupted download with an HTTP range request."""
    partial_path = path.with_name(f"{path.name}.partial")
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            offset = offset if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
            total_bytes = offset + int(response.headers.get("Content-Length", 0))
            with (
                partial_path.open("ab" if offset else "wb") as file,
                tqdm.wrapattr(file, "write", total=total_bytes, initial=offset, desc=path.name) as tracked_file,
            ):
                shutil.copyfileobj(response, tracked_file)
        if partial_path.stat().st_size < total_bytes:
            raise ConnectionError("the connection closed early")
    except (OSError, http.client.HTTPException) as error:
        is_complete = getattr(error, "code", None) == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if not is_complete:
            raise UserError(
                f"Downloading {url} failed ({format_error(error)}). "
                f"Run the command again to resume, or put the file in {path.parent}."
            ) from error
    partial_path.rename(path)
