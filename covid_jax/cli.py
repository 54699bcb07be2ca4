"""The command line: parses flags and calls the public API. Heavy imports are deferred, so `--help` is fast."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import covid_jax
from covid_jax import runtime
from covid_jax.errors import SignalInterrupt, UserError

COMMANDS = {  # name: (example arguments, summary)
    "predict": ("SCAN --out=out", "Writes masks, measurements and reports. The same command resumes."),
    "measure": ("SCAN --lesion=MASK --out=out", "Measures masks from any tool, and predicts the missing ones."),
    "analyze": ("RESULTS --clinical=FILE --outcome=COLUMN --out=out", "Writes Table 1, associations and figures."),
    "inspect": ("DATA", "Shows a training set's contents, errors and preprocessed slices."),
    "train": ("--config=fast --config.data.source=DATA", "Trains and tests a model; without a source, on phantoms."),
    "evaluate": ("--model=RUN --data=DATA --out=out", "Scores a model, or with --masks another tool."),
    "compare": ("RUN RUN --out=out", "Writes a table and plots of finished runs."),
    "sweep": ("unet unet_gan --out=runs --seeds=3", "Trains configs over folds and seeds, then compares them."),
    "reproduce": ("DATA --out=papers", "Runs both papers' experiments as three sweeps."),
    "export": ("RUN --out=model.safetensors", "Writes a model as one file, for --model or as .onnx."),
}
TRAINING_COMMANDS = {"train", "sweep", "reproduce"}
TITLE = "COVID-19 lesions on chest CT. Research software, not a medical device."
FOOTER = "`train` is the default command, and `python launch.py` is the same program. Each command has its own --help."


class CommandParser(argparse.ArgumentParser):
    """Parses the flags of `command` into keyword arguments for the function of that name. Raises `UserError`."""

    def __init__(self, command: str) -> None:
        examples = {name: f"  covid-jax {name} {flags}\n      {summary}" for name, (flags, summary) in COMMANDS.items()}
        overview = "\n".join([TITLE, "", *examples.values(), "", FOOTER])
        description = overview if command == "train" else examples[command]
        formatter = argparse.RawTextHelpFormatter
        super().__init__(f"covid-jax {command}", None, description, formatter_class=formatter, allow_abbrev=False)
        self._add_command_flags(command)
        self._add_shared_flags(command)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def _add_command_flags(self, command: str) -> None:
        add = self.add_argument
        match command:
            case "predict":
                add("inputs", nargs="+", metavar="INPUT", help="a scan, directory, zip, or CSV with an image column")
                add("--classifier", metavar="RUN", help="adds the probability of COVID-19")
                add("--probabilities", action="store_true", help="also writes each voxel's lesion probability")
            case "measure":
                add("scan", metavar="SCAN")
                add("--lesion", required=True, metavar="MASK")
                add("--lung", metavar="MASK")
                add("--lobes", metavar="MASK", help="lungmask's file, or TotalSegmentator's file or directory")
                add("--kinds", metavar="MASK", help="lesion types: 1 ground glass, 2 consolidation")
                add("--model", action="append", metavar="RUN", help="predicts missing lung and lesion type masks")
            case "analyze":
                add("results", metavar="RESULTS", help="the output directory of predict")
                add("--clinical", required=True, metavar="FILE", help="a CSV or .xlsx file with a patient column")
                add("--outcome", required=True, metavar="COLUMN", help="a binary or numeric outcome")
                add("--event", metavar="VALUE", help="the outcome's values that are the event, unless 1 or yes")
                add("--covariates", default="", metavar="age,sex", help="the columns to adjust for")
                add("--reader_score", metavar="COLUMN", help="a reader's CT score, from 0 to 25")
            case "inspect":
                add("source", help="a directory, a manifest, phantom or covid19_ct_seg")
                add("--out", default="inspection", metavar="DIR", help="for the report (default: inspection)")
            case "train":
                self.usage = "covid-jax --config=CONFIG [--workdir=RUN] [--config.KEY=VALUE ...] [--flagfile=FILE]"
                add("--config", help="a packaged config's name, or a config file")
                add("--workdir", metavar="RUN", help="run directory (default: runs/CONFIG-SOURCE); alone, it resumes")
            case "evaluate":
                add("--data", required=True, metavar="SOURCE", help="the data set with the ground truth")
                add("--split", default="test", choices=("test", "val", "train", "all"), help="default: test")
                add("--unrelated_ids", action="store_true", help="equal ids here and in training are other patients")
            case "compare":
                add("runs", nargs="+", metavar="RUN", help="a run, an output of evaluate, or a directory of these")
            case "sweep":
                add("configs", nargs="+", metavar="CONFIG", help="a name or file; overrides as in unet:model.width=2")
            case "reproduce":
                add("lesions", metavar="LESIONS", help="a training set with masks")
                add("--classes", metavar="SOURCE", help="a training set with class labels, for the classifiers")
            case "export":
                add("run", metavar="RUN", help="a run, an exported model, or bundled")

    def _add_shared_flags(self, command: str) -> None:
        add = self.add_argument
        if command not in {"train", "inspect"}:
            add("--out", required=True, metavar="FILE" if command == "export" else "DIR")
        if command in {"predict", "evaluate"}:
            add_exclusive = self.add_mutually_exclusive_group().add_argument
            help_text = "a run, an exported model or a sweep; repeat it for an ensemble (default: the bundled model)"
            add_exclusive("--model", action="append", metavar="RUN", help=help_text)
            if command == "evaluate":
                add_exclusive("--masks", metavar="DIR", help="masks named like the images, or the output of predict")
            add("--threshold", type=float, metavar="P", help="overrides the model's threshold, from 0 to 1")
        if command in {"predict", "evaluate", "export"}:
            add("--config", metavar="FILE", help="the config file that defines a custom network")
            add("--step", metavar="N", help="the checkpoint at this step, or last (default: the best)")
        if command in {"predict", "measure"}:
            add("--ids", action="store_true", help="adds the headers' patient id, date, UIDs, age and sex to the table")
            add("--redo", action="store_true", help="recomputes finished cases; edited masks are kept")
            add("--dicom_seg", action="store_true", help="also writes a DICOM SEG for each DICOM series")
            add("--slicer", action="store_true", help="also writes the CT and one segmentation to correct in 3D Slicer")
            add("--spacing", metavar="X,Y,Z", help="overrides the voxel spacing, in mm along the file's axes")
        if command in {"predict", "measure", "inspect", "evaluate"}:
            add("--to_hu", metavar="SLOPE,INTERCEPT", help="rescales stored values to Hounsfield units")
            add("--orientation", metavar="LPS", help="axis directions, if the header's are missing or wrong")
        if command in {"measure", "inspect", "evaluate"}:
            add("--lesion_values", metavar="1,2", help="the mask labels that are lesions")
        if command in {"sweep", "reproduce"}:
            add("--folds", type=int, metavar="N", help="cross-validate in N folds")
            add("--seeds", type=int, default=1, metavar="N", help="repeat with N seeds")
        if command in TRAINING_COMMANDS:
            add("--coordinator", metavar="HOST:PORT", help="address of process 0, outside SLURM and TPU pods")
            add("--processes", type=int, metavar="N", help="with --coordinator: the process count")
            add("--process_id", type=int, metavar="I", help="with --coordinator: this process's index, from 0")

    def parse_with_overrides(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Expands `--flagfile`, and returns the options with the `--config.KEY` flags as `overrides`."""
        from absl import flags

        # Overrides stay strings until `settings` knows their types: one flag may apply to every config of a sweep.
        override_flags = flags.FlagValues()
        try:
            arguments = override_flags.read_flags_from_files(arguments)
            for name in dict.fromkeys(flag[2:].split("=")[0] for flag in arguments if flag.startswith("--config.")):
                flags.DEFINE_string(name, None, "A config override.", flag_values=override_flags)
            _, *arguments = override_flags([self.prog, *arguments], known_only=True)
        except flags.Error as error:
            self.error(str(error))
        overrides = {name.removeprefix("config."): value for name, value in override_flags.flag_values_dict().items()}
        return vars(self.parse_intermixed_args(arguments)) | {"overrides": overrides}


def run_command(command: str, arguments: Sequence[str]) -> None:
    """Parses `arguments`, calls `covid_jax.<command>` with them, and prints the result."""
    start_time, parser, trains = time.monotonic(), CommandParser(command), command in TRAINING_COMMANDS
    options = parser.parse_with_overrides(arguments) if trains else vars(parser.parse_intermixed_args(arguments))
    runtime.tune_process()  # after parsing, so that --help and a mistyped flag need not wait
    if trains:
        from covid_jax import distributed

        distributed.initialize_cluster(*(options.pop(name) for name in ("coordinator", "processes", "process_id")))
        if not distributed.is_primary_process():
            logging.getLogger("covid_jax").setLevel(logging.ERROR)
    if command == "train":
        options["started"] = start_time
    result = getattr(covid_jax, command)(**options)
    match command:
        case "train" | "evaluate" if result:  # only the primary process has metrics
            _print_metrics(result)
        case "predict" | "measure":
            _print_summary(result, options["out"])
        case "inspect":
            print(f"Report: {result['report']}")
            if errors := result["faults"]:
                raise UserError("\n".join([f"Training would fail with {len(errors)} error(s):", *errors]))


def _print_summary(rows: list[dict[str, Any]], output_directory: str) -> None:
    """Prints the path of the summary table, and raises `UserError` if any of its `rows` failed."""
    table_path = os.path.join(output_directory, "summary.csv")
    print(f"Summary: {table_path}")
    if failed := [row for row in rows if row["status"] == "failed"]:
        message = f"{len(failed)} of {len(rows)} cases failed. The errors are in {table_path}."
        raise UserError(failed[0]["error"] if len(rows) == 1 else message)


def _print_metrics(metrics: dict[str, Any]) -> None:
    from covid_jax.reports.rendering import format_interval, format_number

    key, title = ("dice", "Dice per patient") if "dice" in metrics else ("auc", "AUC")
    caveats = "".join(f", {caveat}" for caveat in ("synthetic", "leaking") if metrics[caveat])
    interval = metrics[f"{key}_interval"]
    uncertainty = f"95% CI {format_interval(interval)}" if interval else "too few patients for a confidence interval"
    print(f"{title}: {format_number(metrics[key])} ({uncertainty}{caveats})")
    print(f"Report: {metrics['report']}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command in `arguments` (default: `sys.argv`). Without a command name, it trains."""
    if arguments is None and sys.orig_argv[-len(sys.argv) :] == sys.argv:  # not embedded, as by IPython's %run
        runtime.restart_with_huge_pages()
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    runtime.configure_logging()
    try:
        command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "train"
        if command not in COMMANDS:
            raise UserError(f"There is no command '{command}'. Use one of: {', '.join(COMMANDS)}.")
        run_command(command, arguments)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped. Finished work is saved.", file=sys.stderr)
        sys.exit(128 + (interrupt.signal_number if isinstance(interrupt, SignalInterrupt) else signal.SIGINT))
