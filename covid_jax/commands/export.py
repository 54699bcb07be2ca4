"""The `export` command."""

from covid_jax.errors import UserError
from covid_jax.inference.onnx_export import save_onnx
from covid_jax.runs.weights import StepSelector, Weights, load_weights
from covid_jax.settings import load_config
from covid_jax.utils.filesystem import PathLike, to_absolute_path


def export(run: PathLike, out: PathLike, *, step: StepSelector = None, config: PathLike | None = None) -> None:
    """Writes a model to one file: a segmenter as safetensors, for `--model`, or a segmenter or classifier as ONNX.

    Args:
        run: A run directory, an exported safetensors file, or "bundled".
        out: The path of the file to write. Its suffix, .safetensors or .onnx, selects the format.
        step: A step number or "last". By default, the step with the highest validation score.
        config: The config file that registers a custom network, which ONNX needs.
    """
    path, writers = to_absolute_path(out), {".safetensors": _save_safetensors, ".onnx": save_onnx}
    if (write := writers.get(path.suffix.lower())) is None:
        raise UserError(f"--out is {out}. Its suffix selects the format, and must be {' or '.join(writers)}.")
    if config:
        load_config(str(config))
    write(load_weights(None if run == "bundled" else run, step), path)


def _save_safetensors(weights: Weights, path: PathLike) -> None:
    if weights.is_classifier:
        raise UserError(
            f"The model '{weights.name}' is a classifier, which needs its segmenter too. Copy the run directory "
            "instead, or export the network alone with --out=FILE.onnx."
        )
    weights.save(path)
