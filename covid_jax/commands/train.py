"""The `train` command: from a config to a run directory with checkpoints and a test report."""

import logging
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from covid_jax import distributed, settings
from covid_jax.errors import UserError
from covid_jax.evaluation.comparison import estimate_gain
from covid_jax.reports.evaluation import write_evaluation_outputs
from covid_jax.reports.metrics_file import Provenance
from covid_jax.runs.identity import compute_weight_ids
from covid_jax.runs.migrations import JsonDict
from covid_jax.runs.resumption import check_split_unchanged, plan_record
from covid_jax.runs.run_directory import RunDirectory, RunRecord
from covid_jax.runs.weights import Weights, load_weights
from covid_jax.training.classification import set_up_classification
from covid_jax.training.fine_tuning import inherit_parent_config, load_parent_weights
from covid_jax.training.loop import fit
from covid_jax.training.progress import Progress
from covid_jax.training.segmentation import set_up_segmentation
from covid_jax.training.setup import ExperimentSetup, check_network
from covid_jax.utils.filesystem import PathLike

log = logging.getLogger(__name__)


class RunPlan(NamedTuple):
    config: ConfigDict  # resolved and validated
    run: RunDirectory
    record: RunRecord


def train(
    config: str | None = None,
    workdir: PathLike | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    started: float | None = None,
) -> JsonDict:
    """Trains or resumes a run, then evaluates its best checkpoint on the test split.

    Args:
        config: A packaged config's name or a config file's path. None resumes `workdir` with its recorded config.
        workdir: The run directory. By default, `runs/CONFIG-SOURCE`.
        overrides: Values by dotted config key.
        started: The `time.monotonic()` from which `train.minutes` counts. By default, the time of this call.

    Returns:
        The content of `metrics.json` on process 0, and an empty dict on the other processes.
    """
    started = started or time.monotonic()
    distributed.initialize_cluster()
    with distributed.exit_all_on_error():
        plan = plan_run(config, workdir, overrides or {})
        if plan.config.data.source != "phantom":
            log.info(f"Training {plan.config.name} on {plan.config.data.source}.")
        else:
            log.info("Training on synthetic phantoms. For real scans, add --config.data.source=DIRECTORY.")
            if config:
                log.info(settings.describe_phantom_scaling(str(config), plan.config))
        log.info(f"Run directory: {plan.run.path}. Devices: {jax.device_count()} x {jax.devices()[0].device_kind}.")
        return _execute_plan(plan, started)


def plan_run(config: str | None, workdir: PathLike | None, overrides: Mapping[str, object]) -> RunPlan:
    """Resolves these arguments of `train`, and makes every check that needs no data. Writes nothing."""
    if config:
        resolved = settings.load_config(str(config), overrides)
        run = RunDirectory(workdir or _get_default_workdir(resolved))
        if resolved.train.fine_tune and (parent := load_parent_weights(resolved, run)):
            inherit_parent_config(resolved, parent, overrides)
        if run.exists():
            settings.copy_derived_values(resolved, run.read_record().config)
    elif workdir:
        run = RunDirectory(workdir)
        resolved = settings.restore_config(run.read_record().config, overrides)
    else:
        raise UserError("Give --config to start a run, or --workdir alone to resume one.")
    weight_ids = compute_weight_ids(resolved.to_dict()) if config else {}
    record = plan_record(run, resolved.to_dict(), weight_ids, jax.device_count())
    check_network(resolved)
    distributed.get_local_batch_indices(record.batch_size)  # rejects an indivisible size
    return RunPlan(resolved, run, record)


def set_up_run(plan: RunPlan) -> ExperimentSetup:
    """Prepares and splits the data. Rejects images and masks that differ from those that the run has recorded."""
    set_up = set_up_classification if plan.config.task == "classification" else set_up_segmentation
    with distributed.primary_process_first("data prepared"):
        setup = set_up(plan.config, plan.run)
    check_split_unchanged(plan.run, setup.split)
    distributed.sync_processes("run directory read")
    return setup


def _execute_plan(plan: RunPlan, started: float) -> JsonDict:
    config, run, record = plan
    is_primary = distributed.is_primary_process()
    with run.acquire_lock() if is_primary else nullcontext():
        setup = set_up_run(plan)
        if is_primary:
            parent_index = setup.parent.training_data_index if setup.parent else None
            record = replace(record, config=config.to_dict())  # with the values that the setup has derived
            run.write_records(record, setup.split, parent_index)
            if setup.segmenter:
                run.write_model_index(run.segmenter, setup.segmenter.training_data_index)
            for model, path in ((setup.segmenter, run.segmenter), (setup.baseline, run.initial_weights)):
                if model:  # also on resuming, which removes the id hashes of formats 1 and 2
                    model.save(path)
        progress = fit(config, setup.training, run, record.batch_size, started)
        weights = load_weights(run.path)  # on every process, to keep Orbax's operation counters equal
        metrics = _write_test_report(config, run, setup, weights, progress) if is_primary else {}
        distributed.sync_processes("report written")
    return metrics


def _get_default_workdir(config: ConfigDict) -> Path:
    parts = [config.name, *settings.get_source_names(config.data.source)]
    if config.data.folds:
        parts.append(f"fold{config.data.fold}")
    if config.seed:
        parts.append(f"seed{config.seed}")
    if config.data.split_by == "slice":
        parts.append("by-slice")
    return Path("runs") / "-".join(parts)


def _write_test_report(
    config: ConfigDict, run: RunDirectory, setup: ExperimentSetup, weights: Weights, progress: Progress
) -> JsonDict:
    result, gain = setup.evaluate(weights), None
    if setup.baseline:  # the weights of step 0 are the baseline's
        gain = estimate_gain(result, setup.evaluate(setup.baseline) if weights.validation.step else result)
    provenance = Provenance(
        name=config.name,
        data=" and ".join(settings.get_source_names(config.data.source)),
        split="test",
        notes=setup.notes,
        synthetic=weights.is_synthetic,
        leaking=config.data.split_by == "slice" or setup.is_leaking,
        excluded_patients=setup.excluded_patients,
        model_id=weights.model_id,
        parameter_count=weights.parameter_count,
        step=weights.validation.step,
        postprocess_params=weights.validation.cuts,
        gain=gain,
        progress=progress,
    )
    metrics = write_evaluation_outputs(run, result, provenance)
    if gain:
        log.info(provenance.fine_tuning_summary)
    return metrics
