import shutil

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from covid_jax.runs import checkpoints
from covid_jax.runs.validation import ValidationResult


def test_an_uncommitted_checkpoint_under_its_final_name_is_ignored(tmp_path, monkeypatch):
    def create_bucket_context(*arguments, create_context=checkpoints._create_context, **options):
        """Commits by a marker file and not by a rename, as Orbax does in a bucket."""
        context = create_context(*arguments, **options)
        context.atomicity.mode = type(context.atomicity.mode).COMMIT_FILE
        return context

    monkeypatch.setattr(checkpoints, "_create_context", create_bucket_context)
    directory, ignore = epath.Path(tmp_path), shutil.ignore_patterns("commit_*", "d")
    for score in (1, 2):
        writer = checkpoints.BestCheckpointWriter(directory)
        writer.save_if_best({"weights": np.full(3, score)}, ValidationResult(score))
        writer.close()
        shutil.copytree(directory / str(score), directory / str(score + 1), ignore=ignore)
        assert checkpoints.list_checkpoints(directory) == [score]
    assert checkpoints.load_checkpoint(directory / "2")[0]["weights"].tolist() == [2, 2, 2]


def test_an_array_of_the_concurrency_limit_or_larger_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_CONCURRENT_BYTES", 4096)
    tree = {"equal": jnp.arange(1024.0), "larger": jnp.arange(5000.0)}
    writer = checkpoints.CheckpointWriter(epath.Path(tmp_path), keep=1)
    writer.save(1, tree, {})
    writer.close()
    np.testing.assert_equal(checkpoints.load_checkpoint(epath.Path(tmp_path) / "1")[0], jax.device_get(tree))
