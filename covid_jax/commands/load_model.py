"""Prediction from Python: load a model once, then call it on paths or arrays."""

from covid_jax.inference.model import Model
from covid_jax.inference.segmenter import ModelPaths
from covid_jax.runs.weights import StepSelector
from covid_jax.utils.filesystem import PathLike


def load_model(
    model: ModelPaths = None,
    classifier: PathLike | None = None,
    *,
    threshold: float | None = None,
    step: StepSelector = None,
    config: PathLike | None = None,
) -> Model:
    """Loads a model to call on scans, as in `load_model()("scan.nii.gz")`.

    Args:
        model: A run directory, an exported file, a sweep directory, or a list of these to average. Defaults to the
            bundled weights.
        classifier: A classifier's run directory, which adds the probability of COVID-19.
        threshold: A lesion threshold between 0 and 1, in place of the validated one.
        step: The training step of the checkpoint, or "last". Defaults to the best on validation.
        config: The config file that registers a custom network.
    """
    return Model(model, classifier, threshold=threshold, step=step, config=config)
