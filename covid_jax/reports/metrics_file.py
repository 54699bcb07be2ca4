"""Serialises an evaluation result and its provenance as the content of metrics.json and patients.csv."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from covid_jax.evaluation.classification import ClassificationResult
from covid_jax.evaluation.comparison import MODEL_COLUMN
from covid_jax.evaluation.confidence_intervals import Estimate
from covid_jax.evaluation.segmentation import ScoreSummary, SegmentationResult
from covid_jax.evaluation.untrained import diagnose_untrained
from covid_jax.reports.document import format_gain
from covid_jax.runs.migrations import JsonDict
from covid_jax.runs.validation import PostprocessParams
from covid_jax.training.progress import Progress

SIZE_COLUMNS = ("lesion_percent", "true_lesion_percent", "lesion_pixels", "false_positive_pixels", "false_positive_ml")


@dataclass(frozen=True)
class Provenance:
    """Which model and data produced a result."""

    name: str  # of the config, or of the directory with another tool's masks
    data: str = ""  # the source's name, without its parent directories
    split: str = "test"
    notes: Sequence[str] = ()
    synthetic: bool = False
    leaking: bool = False
    excluded_patients: Sequence[str] = ()  # not scored, because the model was trained or validated on them
    model_id: str | None = None
    parameter_count: int | None = None
    step: int | None = None  # of the evaluated weights; None for an ensemble
    postprocess_params: Mapping[str, PostprocessParams] = field(default_factory=dict)
    progress: Progress | None = None  # None outside a training run
    gain: Estimate | None = None  # of fine-tuning over the starting model, in test Dice or AUC

    @property
    def description(self) -> str:
        """One sentence for captions, so that a table identifies its model and data wherever it is pasted."""
        steps = "" if self.step is None else f" at step {self.step:,}"
        steps += f" of {self.progress.step:,}" if self.progress else ""
        flags = "".join(f", {flag}" for flag in ("synthetic", "leaking") if getattr(self, flag))
        params = self.postprocess_params.get("lesion")
        threshold = f", threshold {params.threshold:.4g}" if params else ""
        return f"{self.name}{steps}{threshold}, scored on {self.data} (split: {self.split}{flags})."

    @property
    def fine_tuning_summary(self) -> str:
        if not self.gain:
            return ""
        if not self.step:
            return "Fine-tuning never clearly beat the starting model on held-out patients, so that model is kept."
        context = "On the test set" if self.split == "test" else f"In {self.split}"
        return f"{context}, fine-tuning changes the score by {format_gain(self.gain)}."


def serialise_segmentation(result: SegmentationResult, provenance: Provenance) -> tuple[JsonDict, list[JsonDict]]:
    """Returns the content of metrics.json, and a row of patients.csv for each patient."""
    by_patient = {
        score.patient: score.metrics | {key: getattr(score, key) for key in SIZE_COLUMNS} for score in result.patients
    }
    metrics = _serialise_summary(result.overall) | _serialise_provenance(provenance) | {"task": "segmentation"}
    metrics["sources"] = {name: _serialise_summary(summary) for name, summary in result.sources.items()}
    metrics["by_patient"], metrics["custom_metrics"] = by_patient, result.custom_metrics
    metrics["test_set"] = {score.patient: score.content_hash for score in result.patients}
    metrics["agreement"] = _serialise_estimates({"bias": result.agreement.bias}) | {"limits": result.agreement.limits}
    if params := provenance.postprocess_params.get("lesion"):
        metrics |= {"threshold": params.threshold, "speck": params.speck, "seconds_per_slice": result.seconds_per_slice}
    return _add_diagnosis(metrics), [
        {"patient": score.patient, "source": score.source, "slices": score.slice_count, **by_patient[score.patient]}
        for score in result.patients
    ]


def serialise_classification(result: ClassificationResult, provenance: Provenance) -> tuple[JsonDict, list[JsonDict]]:
    """Returns the content of metrics.json, and a row of patients.csv for each image."""
    columns = {MODEL_COLUMN: result.model} | result.baselines
    rows = [
        {"image": case.name, "patient": case.patient, "label": case.label, "positive": bool(result.labels[index])}
        | {column: float(scores.probabilities[index]) for column, scores in columns.items()}
        for index, case in enumerate(result.cases)
    ]
    metrics = _serialise_estimates(result.model.metrics) | _serialise_provenance(provenance)
    metrics |= {
        "task": "classification",
        "positive_label": result.positive_label,
        "confusion": result.confusion._asdict(),
        "baselines": {name: _serialise_estimates(scores.metrics) for name, scores in result.baselines.items()},
        "gain_over_baselines": {name: _serialise_estimates({"auc": gain}) for name, gain in result.gains.items()},
        "not_better_than": [name for name, gain in result.gains.items() if gain.verdict != "higher"],
        "by_image": rows,
        "test_set": {case.name: value for case, value in zip(result.cases, result.content_hashes, strict=True)},
    }
    return _add_diagnosis(metrics), rows


def _add_diagnosis(metrics: JsonDict) -> JsonDict:
    note = diagnose_untrained(metrics)
    return metrics | {"trained": not note, "notes": metrics["notes"] + ([note] if note else [])}


def _serialise_estimates(estimates: Mapping[str, Estimate]) -> JsonDict:
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {f"{name}_interval": estimate.interval for name, estimate in estimates.items()}


def _serialise_summary(summary: ScoreSummary) -> JsonDict:
    fields = {key: value for key, value in asdict(summary).items() if key != "means"}
    return _serialise_estimates(summary.means) | fields


def _serialise_provenance(provenance: Provenance) -> JsonDict:
    fields: JsonDict = {"config": provenance.name, "data": provenance.data, "split": provenance.split}
    fields |= {"synthetic": provenance.synthetic, "leaking": provenance.leaking}
    fields |= {"notes": list(provenance.notes), "left_out": list(provenance.excluded_patients)}
    if provenance.model_id:
        fields |= {"model": provenance.model_id, "parameters": provenance.parameter_count, "step": provenance.step}
    if provenance.gain:
        fields |= _serialise_estimates({"gain_over_start": provenance.gain})
    if progress := provenance.progress:
        fields["training"] = {
            "steps": progress.step,
            "minutes": progress.seconds / 60,
            "planned_minutes": progress.minutes or 0,
            "best_step": provenance.step,
            "validations": progress.validations,
            "losses": progress.losses,
        }
    return fields
