"""Writes the outputs of `train` and `evaluate`: metrics.json, patients.csv, and the report with its files."""

import logging

from covid_jax.evaluation.classification import ClassificationResult
from covid_jax.evaluation.comparison import EvaluationResult
from covid_jax.evaluation.segmentation import PREVIEW_SIZE, SegmentationResult, SlicePreview
from covid_jax.reports.document import (
    INTERVAL_NOTE,
    Report,
    Table,
    format_estimate,
    format_gain,
    format_metric_name,
    format_patient_count,
)
from covid_jax.reports.figures import Chart, plot_bland_altman, plot_curves, plot_overlays
from covid_jax.reports.metrics_file import Provenance, serialise_classification, serialise_segmentation
from covid_jax.reports.rendering import format_number, render_template
from covid_jax.reports.slice_views import SliceView, create_slice_view
from covid_jax.runs.migrations import JsonDict
from covid_jax.runs.run_directory import EvaluationDirectory
from covid_jax.utils.filesystem import write_csv, write_json

log = logging.getLogger(__name__)
MAX_EXAMPLE_PATIENTS = 6  # whose slices are stored, so that `compare` can show models side by side


def write_evaluation_outputs(output: EvaluationDirectory, result: EvaluationResult, provenance: Provenance) -> JsonDict:
    """Writes `result` into `output`. Returns the content of metrics.json, with the report's path as "report"."""
    if isinstance(result, SegmentationResult):
        metrics, rows = serialise_segmentation(result, provenance)
        report = _build_segmentation_report(result, provenance, metrics)
        patients = sorted(result.largest_lesions)[:: len(result.largest_lesions) // MAX_EXAMPLE_PATIENTS + 1]
        write_json(output.examples, {name: _create_view(result.largest_lesions[name]) for name in patients})
    else:
        metrics, rows = serialise_classification(result, provenance)
        report = _build_classification_report(result, provenance, metrics)
    if not metrics["trained"]:
        log.warning(metrics["notes"][-1])
    write_csv(output.patients, rows)
    report.write(output.report)
    write_json(output.metrics, metrics)  # last, because it marks the directory as complete
    return metrics | {"report": str(output.report)}


def _build_segmentation_report(result: SegmentationResult, provenance: Provenance, metrics: JsonDict) -> Report:
    metric = "Mean Dice of the targets" if len(provenance.postprocess_params) > 1 else "Dice"
    charts = _plot_training_history(provenance, metric)
    for target, params in provenance.postprocess_params.items():
        if params.sweep:
            thresholds, dice = zip(*params.sweep, strict=True)
            curves = {"Dice": (thresholds, dice)}
            figure = plot_curves(
                curves, vline=params.threshold, xlabel="Threshold", ylabel="Validation Dice", ylim=(0, 1)
            )
            caption = f"Validation Dice (F1) of the {target} by threshold; the line marks the selected one"
            charts.append(Chart(f"{target}_threshold", caption, figure))
    if len(result.agreement.ground_truth):
        caption = "Bland-Altman plot of the lesion's percentage of the lungs, with a point for each patient"
        charts.append(Chart("agreement", caption, plot_bland_altman(result.agreement)))

    names = [name for name, estimate in result.overall.means.items() if estimate.value is not None]
    sources = result.sources if len(result.sources) > 1 else {}
    summaries = {"": result.overall} | {f", {source}": summary for source, summary in sources.items()}
    rows = [
        [format_metric_name(name) + suffix, format_patient_count(estimate), format_estimate(estimate)]
        for suffix, summary in summaries.items()
        for name, estimate in summary.means.items()
        if name in names
    ]
    caption = (
        f"{provenance.description} Each mean is over the patients for whom the metric is defined, on each scan's "
        f"native grid. Lesion metrics exclude patients without a lesion. {INTERVAL_NOTE}"
    )
    scores = Table("scores", caption, ["Metric", "Patients", "Mean (95% CI)"], rows)
    patient_rows = [
        [patient.patient, str(patient.slice_count)]
        + [format_number(patient.metrics[name]) for name in names]
        + [format_number(percent, 1) for percent in (patient.lesion_percent, patient.true_lesion_percent)]
        + [format_number(patient.false_positive_pixels, 0)]
        for patient in result.patients
    ]
    header = ["Patient", "Slices", *map(format_metric_name, names)]
    header += ["Lesion (%)", "True lesion (%)", "False-positive pixels"]
    examples = _select_examples(result)
    patients = Table("patients", f"{provenance.description} The metrics of each patient.", header, patient_rows)
    context = {"scores": scores, "patients": patients, "examples": examples}
    html = render_template("segmentation.html", metrics=metrics, provenance=provenance, charts=charts, **context)
    if examples:
        charts.append(Chart("patients", "", plot_overlays([(title, view) for title, _, view in examples])))
    return Report(html, charts, [scores, patients])


def _select_examples(result: SegmentationResult) -> list[tuple[str, str, SliceView]]:
    """Returns (title, caption, view) for the best, median and worst Dice. Ranks with an equal Dice share one panel."""
    positives = [patient for patient in result.patients if patient.lesion_pixels]
    ranked = sorted(positives, key=lambda patient: -(patient.lesion_metrics["dice"] or 0))
    dice_texts = [format_number(patient.lesion_metrics["dice"]) for patient in ranked]
    ranks = {"Best": 0, "Worst": len(ranked) - 1, "Median": len(ranked) // 2} if ranked else {}
    first_ranks = {dice_texts[index]: (index, rank) for rank, index in reversed(ranks.items())}
    examples = []
    for index, rank in sorted(first_ranks.values()):
        name, tied_count = ranked[index].patient, dice_texts.count(dice_texts[index])
        preview = (result.largest_errors if rank == "Worst" else result.largest_lesions)[name]
        label = f"{rank} ({tied_count} tied)" if tied_count > 1 else rank
        if tied_count == len(ranked):
            label = f"All {tied_count} patients with a lesion are tied" if tied_count > 1 else "Only one with a lesion"
        examples.append((f"{label}: {name}, Dice {dice_texts[index]}", preview.caption, _create_view(preview)))
    return examples


def _create_view(preview: SlicePreview) -> SliceView:
    masks = {"truth": preview.ground_truth, "lesion": preview.prediction}
    return create_slice_view(preview.image, masks, size=PREVIEW_SIZE)


def _build_classification_report(result: ClassificationResult, provenance: Provenance, metrics: JsonDict) -> Report:
    classifiers = {"model": result.model} | result.baselines
    rows = [
        [format_metric_name(name), format_patient_count(estimate)]
        + [format_estimate(scores.metrics[name]) for scores in classifiers.values()]
        for name, estimate in result.model.metrics.items()
    ]
    gains = (format_gain(result.gains.get(name)) for name in classifiers)
    rows.append(["The model's gain in AUC", format_patient_count(result.model.metrics["auc"]), *gains])
    caption = (
        f"{provenance.description} All metrics but AUC use a probability threshold of 0.5. Patients are those in the "
        f"denominator of the model's metric. {INTERVAL_NOTE}"
    )
    table = Table("scores", caption, ["Metric", "Patients", *map(format_metric_name, classifiers)], rows)
    charts = [*plot_classifier_curves(result), *_plot_training_history(provenance, "AUC")]
    errors = [(metrics["by_image"][index], create_slice_view(image)) for index, image in result.explanations.items()]
    context = {"scores": table, "errors": errors, "explanation_caption": result.explanation_caption}
    html = render_template("classification.html", metrics=metrics, provenance=provenance, charts=charts, **context)
    return Report(html, charts, [table])


def plot_classifier_curves(result: ClassificationResult) -> list[Chart]:
    """Returns the ROC curves of the model and its baselines, if both classes occur, and the calibration curve."""
    from sklearn.calibration import calibration_curve  # slow to import, and segmenters do not need it
    from sklearn.metrics import roc_curve

    charts = []
    if result.model.metrics["auc"].value is not None:
        curves = {
            name: roc_curve(result.labels, scores.probabilities, drop_intermediate=False)[:2]
            for name, scores in ({"model": result.model} | result.baselines).items()
        }
        figure = plot_curves(curves, diagonal=True, xlabel="1 \N{MINUS SIGN} specificity", ylabel="Sensitivity")
        charts.append(Chart("roc", "ROC", figure))
    fractions, means = calibration_curve(result.labels, result.model.probabilities, pos_label=True, n_bins=8)
    curves = {"model": (means, fractions)}
    figure = plot_curves(curves, diagonal=True, xlabel="Mean predicted probability", ylabel="Fraction of positives")
    return [*charts, Chart("calibration", "Calibration", figure)]


def _plot_training_history(provenance: Provenance, metric: str) -> list[Chart]:
    """Returns the curves of a training run's losses and validation `metric`, and nothing for other evaluations."""
    if not provenance.progress:
        return []
    losses, validations = provenance.progress.losses, provenance.progress.validations
    steps = [row["step"] for row in losses]
    loss_curves = {name: (steps, [row[name] for row in losses]) for name in losses[0] if name != "step"}
    score_curves = {"score": ([row["step"] for row in validations], [row["score"] for row in validations])}
    score_figure = plot_curves(score_curves, vline=provenance.step, xlabel="Step", ylabel=metric, ylim=(0, 1))
    scale = "log" if all(min(values) >= 0 for _, values in loss_curves.values()) else "linear"  # for custom losses
    return [
        Chart("losses", "Losses", plot_curves(loss_curves, xlabel="Step", ylabel="Weighted loss", yscale=scale)),
        Chart("validation", f"{metric} on the validation set; the line marks the selected checkpoint", score_figure),
    ]
