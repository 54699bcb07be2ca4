"""Detects a model that marks everything or nothing, whose score reflects the prevalence and not the images."""

from covid_jax.evaluation.metrics import compute_mean
from covid_jax.runs.migrations import JsonDict

MIN_SENSITIVITY = 0.001  # of a segmenter
MAX_FALSE_POSITIVE_RATE = 0.5  # of a segmenter, in the healthy lung or the whole image


def diagnose_untrained(metrics: JsonDict) -> str | None:
    """Returns a note if the content of metrics.json, of any format, shows an untrained model, and otherwise None."""
    symptom = (_diagnose_classifier if metrics["task"] == "classification" else _diagnose_segmenter)(metrics)
    return symptom and f"{metrics['config']} is not trained: it {symptom}."


def _diagnose_segmenter(metrics: JsonDict) -> str | None:
    if metrics["sensitivity"] is None:  # no patient has a lesion, so an empty prediction is right
        return None
    if metrics["sensitivity"] < MIN_SENSITIVITY:
        return "marks none of the lesions"
    pairs = ((row.get("lesion_percent"), row.get("true_lesion_percent")) for row in metrics["by_patient"].values())
    rate_in_lungs = compute_mean(
        (percent - true) / (100 - true) for percent, true in pairs if None not in (percent, true) and true < 100
    )
    rate_in_image = None if metrics["specificity"] is None else 1 - metrics["specificity"]
    marks_everything = max(rate_in_lungs or 0, rate_in_image or 0) > MAX_FALSE_POSITIVE_RATE
    return "marks most of the healthy lung as lesion" if marks_everything else None


def _diagnose_classifier(metrics: JsonDict) -> str | None:
    """A classifier that gives every image one class is only miscalibrated if its AUC is clearly above chance."""
    is_constant = {metrics["sensitivity"], metrics["specificity"]} == {0, 1}
    lower_bound, _ = metrics["auc_interval"] or (0, 1)
    return "gives every image the same class" if is_constant and lower_bound <= 0.5 else None
