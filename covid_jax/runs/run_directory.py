"""The layout and records of a run directory."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

from etils import epath

from covid_jax import __version__
from covid_jax.data.splits.leakage import TrainingDataIndex, hash_patient_id
from covid_jax.errors import UserError, translate_read_errors
from covid_jax.runs import migrations
from covid_jax.settings import Config, make_paths_absolute
from covid_jax.utils import filesystem

PUBLIC_SOURCES = {"phantom", "covid19_ct_seg"}  # their case names are no secret
RECORDED_PACKAGES = ["covid-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"]
RECORDED_PACKAGES += ["tensorflow-datasets", "numpy", "opencv-python-headless"]


@dataclass(frozen=True)
class RunRecord:
    config: Config
    batch_size: int  # global, over all devices
    weight_ids: Mapping[str, str] = field(default_factory=dict)  # from `compute_weight_ids`, at the start of the run


@dataclass(frozen=True)
class SplitEntry:
    """One image in `split.json`. `splits`, `hashes` and `masks` have one element for each slice."""

    image: str
    patient: str
    label: str | None
    lesion_pixels: int
    splits: list[str]
    hashes: list[str]  # image fingerprints
    masks: list[str] = field(default_factory=list)  # hashes of the ground truth; empty in format 1
    aliases: list[str] = field(default_factory=list)  # hashes of the patient's other ids


class EvaluationDirectory:
    """The paths of the files that `evaluate` writes. A run directory has the same files for its test split."""

    def __init__(self, path: filesystem.PathLike) -> None:
        self.path: epath.Path = filesystem.to_absolute_path(path)
        self.metrics = self.path / "metrics.json"
        self.patients = self.path / "patients.csv"
        self.examples = self.path / "examples.json"
        self.predictions = self.path / "predictions"  # segmenters only
        self.report = self.path / "report.html"


class RunDirectory(EvaluationDirectory):
    """The paths and JSON records of one training run. Constructing it reads and writes nothing."""

    def __init__(self, path: filesystem.PathLike) -> None:
        super().__init__(path)
        self.latest_checkpoints = self.path / "checkpoints" / "latest"
        self.best_checkpoints = self.path / "checkpoints" / "best"
        self.kept_checkpoints = self.path / "checkpoints" / "kept"
        self.initial_weights = self.path / "start.safetensors"  # fine-tuning only
        self.tuning_folds = self.path / "tuning_folds"  # fine-tuning on a few patients only
        self.tensorboard_logs = self.path / "curves"
        self.segmenter = self.path / "segmenter.safetensors"  # classifiers only
        self.baselines = self.path / "baselines.safetensors"  # classifiers only
        self._record = self.path / "run.json"
        self._split = self.path / "split.json"
        # The model copies have no private patient ids, so the run stores each model's whole TrainingDataIndex.
        self._index_paths = {
            self.initial_weights.name: self.path / "inherited.json",
            self.segmenter.name: self.path / "segmenter_seen.json",
        }

    def exists(self) -> bool:
        return self._record.exists()

    def list_subdirectories(self) -> list["RunDirectory"]:
        paths = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [RunDirectory(path) for path in paths if path.is_dir()]

    def read_record(self) -> RunRecord:
        if not self.exists():
            raise UserError(f"{self.path} is not a run directory: it has no run.json. Give a training run's --workdir.")
        stored = read_json(self._record)
        migrations.check_format(stored, self.path)
        return RunRecord(
            migrations.migrate_config(stored["config"]), stored["batch_size"], stored.get("weight_ids", {})
        )

    def read_split(self) -> list[SplitEntry]:
        return [SplitEntry(**entry) for entry in read_json(self._split)] if self._split.exists() else []

    def read_training_data_index(self) -> TrainingDataIndex:
        """Returns the training and validation data of this run and of the models that it was initialized from."""
        rows, entries = [], self.read_split()
        for entry in entries:
            for split, fingerprint in zip(entry.splits, entry.hashes, strict=True):
                rows.append((split, hash_patient_id(entry.patient), fingerprint))
                rows += [(split, alias, "") for alias in entry.aliases]
        index = TrainingDataIndex.from_slices(rows)
        if set(self.read_record().config["data"]["source"].split(",")) <= PUBLIC_SOURCES:
            index = index.publish_ids(entry.patient for entry in entries)
        return index | (self.read_model_index(self.initial_weights) or TrainingDataIndex())

    def is_model_copy(self, path: epath.Path) -> bool:
        """Returns True if `path` is this run's `initial_weights` or `segmenter`."""
        return path in (self.initial_weights, self.segmenter) and self.exists()

    def read_model_index(self, model_copy: epath.Path) -> TrainingDataIndex | None:
        """Returns what the model in `model_copy` has seen, including private ids, or None if it is not recorded."""
        if not (path := self._index_paths[model_copy.name]).exists():
            return None
        stored = read_json(path)
        return migrations.migrate_training_data_index(stored, stored.pop("format", 1))

    def write_model_index(self, model_copy: epath.Path, index: TrainingDataIndex) -> None:
        stored = {"format": migrations.FORMAT_VERSION, **index.to_dict()}
        filesystem.write_json(self._index_paths[model_copy.name], stored)

    def write_records(self, record: RunRecord, split: Sequence[SplitEntry], parent: TrainingDataIndex | None) -> None:
        installed = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions() if dist.name}
        versions = {name: installed.get(name) for name in RECORDED_PACKAGES}
        header = {"format": migrations.FORMAT_VERSION}
        stored = {**header, "release": __version__, "config": make_paths_absolute(record.config)}
        stored |= {"batch_size": record.batch_size, "weight_ids": record.weight_ids, "versions": versions}
        filesystem.write_json(self._record, stored)
        filesystem.write_json(self._split, [asdict(entry) for entry in split])
        if parent:
            self.write_model_index(self.initial_weights, parent)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Excludes other training processes, and makes the directory private: it holds patient ids and images."""
        filesystem.create_private_directory(self.path)
        lock = filesystem.create_directory_lock(self.path)
        try:
            lock.acquire(blocking=False)
        except TimeoutError:
            raise UserError(f"Another process is training in {self.path}. Stop it, or use another --workdir.") from None
        try:
            yield
        finally:
            lock.release()


def read_json(path: epath.Path) -> Any:
    with translate_read_errors(path):
        return json.loads(path.read_bytes())


def get_evaluation_directory(out: filesystem.PathLike) -> EvaluationDirectory:
    """Returns the output directory `out` of a command that writes a report. Rejects a run directory."""
    if RunDirectory(out).exists():
        raise UserError(f"--out={out} is a run directory, whose report would be overwritten. Give another directory.")
    return EvaluationDirectory(out)
