"""Compares covid_jax with its PyTorch peers, on one machine in one run."""

import json
import statistics
import sys
from pathlib import Path

from benchmarks.processes import CLI, HAS_GPU, format_config_flags, get_peer_command, measure_process
from covid_jax.backend import cpu_supports_bfloat16

COHORT_SIZE = 20
UNET3D_SHAPES = (4, 32, 64, 56, 256)  # batch size, patch depth and size, volume depth and size


def compare_time_to_dice(directory: Path, manifest: Path) -> None:
    """Prints the test Dice of both. The five minutes of `fast` include preprocessing and compilation."""
    peer_dice = float(measure_process(*get_peer_command("train.py"), manifest, 10).stdout)
    print(f"Dice of the peer after 10 minutes: {peer_dice:.3f}")
    scores = []
    for seed in range(3):
        workdir, flags = (
            directory / str(seed),
            format_config_flags({"data.source": manifest, "train.minutes": 5, "seed": seed}),
        )
        measure_process(*CLI, "--config=fast", f"--workdir={workdir}", *flags, cache=directory / f"cache{seed}")
        scores.append(json.loads((workdir / "metrics.json").read_text())["dice"])
        print(f"Dice of fast after 5 minutes, seed {seed}: {scores[-1]:.3f}")
    print(f"Mean: {statistics.mean(scores):.3f}")


def compare_time_to_auc(directory: Path, manifest: Path) -> None:
    """Prints the test AUC of both after five minutes, in three folds by patient. Both read the image without a mask."""
    overrides = {"data.source": manifest, "data.input": "image", "data.folds": 3, "train.minutes": 5}
    aucs, peer_aucs = [], []
    for fold in range(3):
        workdir, flags = directory / str(fold), format_config_flags(overrides | {"data.fold": fold})
        measure_process(
            *CLI, "--config=fast_classifier", f"--workdir={workdir}", *flags, cache=directory / f"cache{fold}"
        )
        aucs.append(json.loads((workdir / "metrics.json").read_text())["auc"])
        peer_aucs.append(float(measure_process(*get_peer_command("classifier.py"), manifest.parent, workdir, 5).stdout))
        print(f"AUC in fold {fold}: {aucs[-1]:.3f} against {peer_aucs[-1]:.3f}")
    print(f"Mean: {statistics.mean(aucs):.3f} against {statistics.mean(peer_aucs):.3f}")


def compare_cgan_step(_: Path) -> None:
    for batch_size in (1, 8):
        compare_step_times("cgan", batch_size, ["stock", "tuned"])


def compare_segmenter_steps(_: Path) -> None:
    for config_name in ("unet", "unetpp", "segnet", "pspnet", "hrnet", "vgg_unet"):
        compare_step_times(config_name, 1, ["tuned"])


def compare_resnet_unet_step(_: Path) -> None:
    compare_step_times("resnet_unet", 4, ["tuned"])


def compare_unet3d(_: Path) -> None:
    """Compares with PyTorch in both precisions. On a CPU the times are CPU times, so pin to one core with taskset."""
    times = json.loads(measure_process(sys.executable, "-m", "benchmarks.unet3d", *UNET3D_SHAPES).stdout)
    for precision in ("float32", "bfloat16") if HAS_GPU or cpu_supports_bfloat16() else ("float32",):
        peer = json.loads(measure_process(*get_peer_command("unet3d.py"), *UNET3D_SHAPES, precision).stdout)
        print(f"unet3d, PyTorch in {precision}: {_format_comparison(times, peer)}")


def time_networks_without_peers(_: Path) -> None:
    for config_name in ("fast", "cnn", "patch_cnn", "capsnet", "fast_classifier"):
        times = _measure_step_times(config_name, 16)
        inference_ms = 1000 * times["inference"] / 16
        print(
            f"{config_name}: step at batch size 16, {times['step']:.3f} s; inference, {inference_ms:.1f} ms per slice"
        )


def compare_predict(directory: Path, series: Path) -> None:
    """Prints medians of three repetitions, so that neither side pays for loading its libraries from a cold disk."""
    repetitions = []
    for cache in (directory / str(index) for index in range(3)):
        results = [measure_process(*get_peer_command("predict.py"), series, directory / "peer.nii.gz")]
        for name in ("cold", "cached"):
            results.append(measure_process(*CLI, "predict", series, f"--out={cache / name}", cache=cache))
        repetitions.append(results)
    peer, cold, cached = map(statistics.median_low, zip(*repetitions, strict=True))
    print(f"predict, peer: {peer}")
    for name, result in (("cold", cold), ("cached", cached)):
        print(f"predict, {name}: {result}, {peer.seconds / result.seconds:.2f}x")


def compare_cohort_predict(directory: Path, series: Path) -> None:
    copies = [_copy_series(series, directory / "cohort" / str(index)) for index in range(COHORT_SIZE)]
    peer = measure_process(*get_peer_command("predict.py"), *copies, directory / "peer.nii.gz")
    result = measure_process(*CLI, "predict", *copies, f"--out={directory / 'results'}", cache=directory / "cache")
    print(f"predict, {COHORT_SIZE} scans: {result} against {peer}, {peer.seconds / result.seconds:.2f}x")


def _copy_series(series: Path, destination: Path) -> Path:
    """Changes each file's DICOM preamble, or `predict` would skip the copy as a duplicate."""
    destination.mkdir(parents=True)
    for path in series.iterdir():
        (destination / path.name).write_bytes(destination.name.encode().ljust(128) + path.read_bytes()[128:])
    return destination


def _measure_step_times(config_name: str, batch_size: int, *overrides: str) -> dict[str, float]:
    command = sys.executable, "-m", "benchmarks.step", config_name, batch_size, *overrides
    return json.loads(measure_process(*command).stdout)


def compare_step_times(config_name: str, batch_size: int, modes: list[str]) -> None:
    """Prints the training step and inference times against PyTorch in each of the `modes` of `peers/step.py`."""
    times = _measure_step_times(config_name, batch_size, "augment.crop=None")  # the peers train on whole slices
    for mode in modes:
        peer_command = get_peer_command("step.py", tuned=mode != "stock")
        peer = json.loads(measure_process(*peer_command, config_name, batch_size, mode).stdout)
        print(f"{config_name}, batch size {batch_size}, {mode} PyTorch: {_format_comparison(times, peer)}")


def _format_comparison(times: dict[str, float], peer: dict[str, float]) -> str:
    assert times["parameters"] == peer["parameters"], (times, peer)
    return "; ".join(
        f"{key} {1000 * times[key]:,.1f} ms against {1000 * peer[key]:,.1f} ms, {peer[key] / times[key]:.2f}x"
        for key in ("step", "inference")
    )
