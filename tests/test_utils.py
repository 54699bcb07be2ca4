import json
import logging

import pytest

from covid_jax.errors import TransientError, UserError, translate_read_errors
from covid_jax.utils import filesystem, progress


def test_progress_is_logged_every_ten_seconds(monkeypatch, caplog):
    clock = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with caplog.at_level(logging.INFO):
        for item, expected in zip(progress.track_progress("abcdefg", "reading", 7), "abcdefg", strict=True):
            assert item == expected
            clock[0] += 4
    assert caplog.messages == ["reading: 4 of 7", "reading: 7 of 7"]


def test_hash_file_matches_the_published_sha256_test_vector(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert filesystem.hash_file(tmp_path / "file") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_cache_directory_follows_xdg_unless_overridden(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("COVID_JAX_CACHE", str(tmp_path / "custom"))
    assert filesystem.get_cache_directory("compiled") == tmp_path / "custom/compiled"
    monkeypatch.delenv("COVID_JAX_CACHE")
    assert filesystem.get_cache_directory("compiled") == tmp_path / "covid_jax/compiled"


@pytest.mark.parametrize("content", ["{broken", None])  # the decoder raises ValueError, and TypeError
def test_decoder_error_names_the_file(content):
    with pytest.raises(UserError, match="scan cannot be read"), translate_read_errors("scan"):
        json.loads(content)


def test_programming_error_in_the_package_is_not_reported_as_a_damaged_file():
    with pytest.raises(AttributeError), translate_read_errors("scan"):
        filesystem.list_visible_entries(None)
    with pytest.raises(UserError, match="cannot be read"), translate_read_errors("scan", AttributeError):
        filesystem.list_visible_entries(None)


def test_memory_error_is_transient():
    with pytest.raises(TransientError, match="Run the command again"), translate_read_errors("scan"):
        raise MemoryError
