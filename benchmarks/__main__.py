"""Runs the named benchmarks, each in its own temporary directory. Use an idle machine."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import accelerator, clusters, cohorts, commands, fine_tuning, limits, parity, speed

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help="default: all; `accelerator` selects every `accelerator.*`")
parser.add_argument("--series", type=Path, help="a chest DICOM series, for predict and cohort")
parser.add_argument("--lesions", type=Path, help="a manifest with masks and splits, for time_to_dice and fine_tuning")
parser.add_argument("--classes", type=Path, help="a manifest of images with class labels, for time_to_auc")
parser.add_argument("--chests", type=Path, nargs="+", help="thin-slice chest scans, for repeated_scans")
args = parser.parse_args()

benchmarks: dict[str, Callable[[Path], None]] = {
    "start_up": commands.time_startup,
    "commands": commands.time_commands,
    "many_pictures": commands.time_many_images,
    "cgan_step": speed.compare_cgan_step,
    "networks": speed.compare_segmenter_steps,
    "resnet_unet": speed.compare_resnet_unet_step,
    "unet3d": speed.compare_unet3d,
    "networks_without_peers": speed.time_networks_without_peers,
    "vgg_features": parity.check_vgg_features,
    "resnet_features": parity.check_resnet_features,
    "large_scan": limits.measure_large_scan,
    "large_set": limits.measure_large_dataset,
    "killed_runs": limits.check_killed_runs,
    "many_cases": cohorts.measure_many_cases,
    "killed_predictions": cohorts.check_killed_predictions,
    "idle_loop": clusters.measure_loop_throughput,
    **{f"accelerator.{name}": check for name, check in accelerator.CHECKS.items()},
}
if "slurm" in args.names:  # opt-in, because it submits jobs
    benchmarks["slurm"] = clusters.check_slurm
if args.series:
    benchmarks["predict"] = partial(speed.compare_predict, series=args.series.absolute())
    benchmarks["cohort"] = partial(speed.compare_cohort_predict, series=args.series.absolute())
if args.chests:
    benchmarks["repeated_scans"] = partial(cohorts.estimate_repeatability, scan_paths=args.chests)
if args.lesions:
    benchmarks["time_to_dice"] = partial(speed.compare_time_to_dice, manifest=args.lesions.absolute())
    benchmarks["fine_tuning"] = partial(fine_tuning.measure_fine_tuning_gain, manifest=args.lesions.absolute())
if args.classes:
    benchmarks["time_to_auc"] = partial(speed.compare_time_to_auc, manifest=args.classes.absolute())
matches = {query: [name for name in benchmarks if query in (name, name.split(".")[0])] for query in args.names}
if unknown_names := [query for query, names in matches.items() if not names]:
    parser.error(f"cannot run {', '.join(unknown_names)}. Choose from {', '.join(benchmarks)}, or give their inputs")
for name in [name for names in matches.values() for name in names] or benchmarks:
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["COVID_JAX_CACHE"] = f"{temp_directory}/default_cache"  # every benchmark starts with a cold cache
        benchmarks[name](Path(temp_directory))
