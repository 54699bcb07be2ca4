"""Training in subprocesses: on several devices and processes, interrupted by signals, and with a full disk."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import covid_jax
from covid_jax.runs.checkpoints import list_checkpoints, load_checkpoint
from covid_jax.runs.run_directory import RunDirectory, read_json
from tests.builders import REPOSITORY_ROOT, format_config_flags, launch_cli, make_tiny_overrides

# One process trains all tasks, since its startup costs more than their steps.
WORKER_SCRIPT = """
import ast, sys
import covid_jax
from covid_jax import distributed
covid_jax.tune_process()
distributed.initialize_cluster(*ast.literal_eval(sys.argv[1]))
for run in ast.literal_eval(sys.argv[2]):
    covid_jax.train(*run)
"""


def load_parameters(workdir):
    directory = RunDirectory(workdir).latest_checkpoints
    state, _ = load_checkpoint(directory / str(list_checkpoints(directory)[0]))
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(state["task"]["model"])])


def assert_parameters_close(workdir, other_workdir):
    # A step changes a parameter by about 1e-4. Adam amplifies rounding errors in the few with a gradient near 0.
    assert np.quantile(np.abs(load_parameters(workdir) - load_parameters(other_workdir)), 0.98) < 1e-5


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def train_in_subprocesses(runs, device_count=1, process_count=1):
    address = f"127.0.0.1:{find_free_port()}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "no_proxy": "127.0.0.1"}
    cluster_arguments = (
        [(address, process_count, index) for index in range(process_count)] if process_count > 1 else [()]
    )
    commands = [[sys.executable, "-c", WORKER_SCRIPT, repr(arguments), repr(runs)] for arguments in cluster_arguments]
    workers = [subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=environment) for command in commands]
    try:
        for worker in workers:
            assert worker.wait(400) == 0
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
def test_one_device_four_devices_and_two_processes_agree(phantom_dataset, tiny_run, tmp_path):
    shared = {"train.batch_size": 4, "train.validations": 1, "optimizer.rate": 1e-4, "preprocess.size": 32}
    segmenter = make_tiny_overrides(phantom_dataset, 4) | shared
    classifier = {"data.source": str(phantom_dataset), "data.segmenter": str(tiny_run), "model.width": 0.125}
    classifier |= {"train.steps": 4, "optimizer.schedule": "constant"} | shared
    overrides_by_config = {"cnn": classifier, "unet": segmenter, "unet_gan": segmenter}

    def list_runs(topology):
        return [(name, str(tmp_path / topology / name), overrides) for name, overrides in overrides_by_config.items()]

    expected_metrics = {run[0]: covid_jax.train(*run) for run in list_runs("one")}
    resharded, extended = shutil.copytree(tmp_path / "one/unet", tmp_path / "resharded"), segmenter | {"train.steps": 5}
    train_in_subprocesses([*list_runs("four"), ("unet", str(resharded), extended)], device_count=4)
    train_in_subprocesses(list_runs("two"), process_count=2)

    for topology in ("four", "two"):
        for name, expected in expected_metrics.items():
            assert_parameters_close(tmp_path / "one" / name, tmp_path / topology / name)
            actual = read_json(RunDirectory(tmp_path / topology / name).metrics)
            expected_score = expected["training"]["validations"][0]["score"]
            assert actual["training"]["validations"][0]["score"] == pytest.approx(expected_score, abs=0.005)
            assert len(actual.get("by_patient") or actual["by_image"]) == 3
    covid_jax.train("unet", tmp_path / "four/unet", extended)
    assert_parameters_close(tmp_path / "four/unet", resharded)


@pytest.mark.slow
def test_an_error_on_the_first_slurm_task_ends_every_task(tiny_run, tmp_path):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    environment = os.environ | {"no_proxy": "127.0.0.1", "JAX_COORDINATOR_PORT": str(find_free_port())}
    environment |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_NODES": "1"}
    environment |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    with RunDirectory(workdir).acquire_lock():  # which only process 0 requests
        tasks = [
            launch_cli(f"--workdir={workdir}", env=environment | {"SLURM_PROCID": index, "SLURM_LOCALID": index})
            for index in "01"
        ]
        try:
            for task in tasks:
                assert "Error on process 0: Another process is training" in task.communicate(timeout=120)[0]
                assert task.returncode == 1
        finally:
            for task in tasks:
                task.kill()


@pytest.mark.slow
def test_a_preempted_run_ends_like_an_uninterrupted_one(phantom_dataset, tmp_path):
    overrides = make_tiny_overrides(phantom_dataset, 200)
    overrides |= {"train.validations": 10, "train.average": 0.2, "optimizer.schedule": "decay"}
    preempted, uninterrupted = tmp_path / "preempted", tmp_path / "uninterrupted"
    for signal_number in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        process = launch_cli("--config=unet", f"--workdir={preempted}", *format_config_flags(overrides))
        next(line for line in process.stdout if "validation score" in line)  # a save begins at this moment
        process.send_signal(signal_number)
        output = process.communicate()[0]
        if signal_number != signal.SIGKILL:
            assert process.returncode == 128 + signal_number
            assert "Stopped and saved" in output
            assert "Traceback" not in output
    actual, expected = (covid_jax.train("unet", workdir, overrides) for workdir in (preempted, uninterrupted))
    np.testing.assert_array_equal(load_parameters(preempted), load_parameters(uninterrupted))
    assert actual["dice"] == expected["dice"]


@pytest.mark.slow
def test_a_failed_write_reports_an_error_and_keeps_earlier_checkpoints(tiny_run, phantom_dataset, tmp_path):
    workdir, overrides = shutil.copytree(tiny_run, tmp_path / "run"), make_tiny_overrides(phantom_dataset, 124)
    script = "import resource as r, covid_jax.cli as cli; r.setrlimit(r.RLIMIT_FSIZE, (40_000, 40_000)); cli.main()"
    command = [sys.executable, "-c", script, "--config=unet", f"--workdir={workdir}", *format_config_flags(overrides)]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1, result.stderr
    assert "could not be written" in result.stderr
    assert "Traceback" not in result.stderr
    np.testing.assert_array_equal(load_parameters(workdir), load_parameters(tiny_run))
    assert covid_jax.train("unet", workdir, overrides)["training"]["steps"] == 124
