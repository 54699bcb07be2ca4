"""Trained weights, loaded from a run's checkpoint or from an exported safetensors file. Neither executes code."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from covid_jax.backend import PyTree
from covid_jax.data.splits.leakage import TrainingDataIndex
from covid_jax.errors import UserError, format_list, translate_read_errors
from covid_jax.runs import migrations
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.validation import ValidationResult
from covid_jax.settings import Config, strip_directories
from covid_jax.utils import filesystem

StepSelector = int | str | None  # a step number, "last", or "best" or None for the highest validation score
BUNDLED_WEIGHTS_PATH = Path(__file__).parent.parent / "bundled" / "fast.safetensors"


@dataclass(frozen=True)
class Weights:
    variables: PyTree  # Flax collections: "params", and "batch_stats" if the network has them
    config: Config
    validation: ValidationResult
    training_data_index: TrainingDataIndex

    @cached_property
    def model_id(self) -> str:
        """The config's name and a SHA-256 prefix of the arrays."""
        digest = hashlib.sha256()
        for _, array in sorted(self._arrays.items()):
            digest.update(array.data)
        return f"{self.name} {digest.hexdigest()[:12]}"

    @property
    def name(self) -> str:
        return str(self.config["name"])

    @property
    def is_synthetic(self) -> bool:
        return bool(self.config["data"]["source"] == "phantom")

    @property
    def is_classifier(self) -> bool:
        return bool(self.config["task"] == "classification")

    @property
    def parameter_count(self) -> int:
        return sum(array.size for name, array in self._arrays.items() if name.startswith("params/"))

    def save(self, path: filesystem.PathLike) -> None:
        """Writes one safetensors file. It is meant for sharing, so it has no private ids or directory names."""
        metadata = {
            "format": migrations.FORMAT_VERSION,
            "config": strip_directories(self.config),
            "validation": asdict(self.validation),
            "seen": self.training_data_index.remove_private_ids().to_dict(),
        }
        filesystem.write_atomic(path, safetensors.numpy.save(self._arrays, {"covid_jax": json.dumps(metadata)}))

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = traverse_util.flatten_dict(self.variables, sep="/")
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def load_weights(model: filesystem.PathLike | None = None, step: StepSelector = None) -> Weights:
    """Loads `model`: a run directory, whose checkpoint `step` selects, an exported file, or None (the bundled one)."""
    path = filesystem.to_absolute_path(model or BUNDLED_WEIGHTS_PATH)
    if not path.exists():
        raise UserError(f"The model {model} does not exist. Give a run directory or an exported .safetensors file.")
    if path.is_dir():
        return _load_run_weights(RunDirectory(path), step)
    if step is not None:
        raise UserError(f"--step={step} requires a run directory. An exported model has the weights of one step only.")
    with translate_read_errors(path, KeyError, TypeError):
        content = path.read_bytes()
        variables = traverse_util.unflatten_dict(safetensors.numpy.load(content), sep="/")
        # safetensors reads metadata from local files only. The format starts with the length of its JSON header.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = json.loads(header.get("__metadata__", {}).get("covid_jax", "{}"))
        migrations.check_format(metadata, path)
        validation = ValidationResult.from_dict(metadata["validation"], metadata["format"])
        index = migrations.migrate_training_data_index(metadata["seen"], metadata["format"])
        if (run := RunDirectory(path.parent)).is_model_copy(path):
            index = run.read_model_index(path) or index
        else:
            index = index.remove_private_ids()  # formats 1 and 2 have them
        return Weights(variables, migrations.migrate_config(metadata["config"]), validation, index)


def _load_run_weights(run: RunDirectory, step: StepSelector) -> Weights:
    # Importing Orbax takes a second, which exported models do not need.
    from covid_jax.runs.checkpoints import list_checkpoints, load_checkpoint

    config = run.read_record().config
    if not (best_indices := list_checkpoints(run.best_checkpoints)):
        raise UserError(f"The run in {run.path} has no validated checkpoint yet. Repeat its training command.")
    variables, metadata = load_checkpoint(run.best_checkpoints / str(best_indices[0]))
    kept_steps, latest_steps = list_checkpoints(run.kept_checkpoints), list_checkpoints(run.latest_checkpoints)
    if str(step) in map(str, kept_steps):
        variables, metadata = load_checkpoint(run.kept_checkpoints / str(step))
    elif latest_steps and str(step) in ("last", str(latest_steps[0])):
        state, progress = load_checkpoint(run.latest_checkpoints / str(latest_steps[0]))
        variables = state.get("average", state["task"]["model"])
        if progress.get("validation"):  # a step without validation uses the best step's post-processing parameters
            metadata = progress["validation"] | {"format": progress["format"]}
        metadata["step"] = latest_steps[0]
    elif str(step) not in ("None", "best", str(metadata["step"])):
        available = format_list([*sorted({*kept_steps, metadata["step"]}), "last"], 30)
        raise UserError(
            f"The run in {run.path} has no weights of step {step}. It has: {available}. "
            "train.keep_weights=True keeps the weights of every validation."
        )
    validation = ValidationResult.from_dict(metadata, metadata["format"])
    return Weights(variables, config, validation, run.read_training_data_index())
