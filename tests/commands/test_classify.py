import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import covid_jax
from covid_jax import UserError
from covid_jax.data.sources import find_cases
from covid_jax.inference.classifier import Classifier, prepare_generated_masks
from covid_jax.inference.segmenter import Segmenter
from covid_jax.utils.filesystem import write_csv
from tests.builders import make_noise_image, read_csv, save_image

SHORT_TRAINING = {"train.steps": 60, "train.validations": 2, "model.width": 0.25, "optimizer.rate": 3e-3}
OVERRIDES_BY_CONFIG = {
    "cnn": {"preprocess.size": 32, "data.input": "both"},
    "patch_cnn": {"preprocess.size": 32, "model.patch": 16},
    "capsnet": {},
}


def compute_slice_auc(run_directory, source):
    """Returns the AUC of positive slices with a predicted lesion against negative slices without one."""
    classifier = Classifier(run_directory)
    dataset = prepare_generated_masks(find_cases(str(source)), classifier.segmenter, classifier.preprocessing)
    examples = [dataset.read(index) for index in range(len(dataset.cases))]
    has_lesion = np.array([example.masks["lesion"].mean() > 1 for example in examples])
    is_positive = np.array([case.label == "covid" for case in dataset.cases])
    assert sum(has_lesion & is_positive) >= 6
    assert sum(~has_lesion & ~is_positive) >= 6
    is_consistent = has_lesion == is_positive
    probabilities = np.array(classifier.predict_probabilities(examples))
    return roc_auc_score(is_positive[is_consistent], probabilities[is_consistent])


@pytest.mark.parametrize("name", OVERRIDES_BY_CONFIG)
@pytest.mark.slow
def test_a_classifier_learns_embeds_its_segmenter_and_explains(name, tiny_run, phantom_dataset, tmp_path, monkeypatch):
    segmenter_directory = shutil.copytree(tiny_run, tmp_path / "segmenter")
    data_overrides = {"data.source": phantom_dataset, "data.segmenter": segmenter_directory}
    metrics = covid_jax.train(name, tmp_path / "run", SHORT_TRAINING | OVERRIDES_BY_CONFIG[name] | data_overrides)
    assert metrics["auc"] == 1
    assert metrics["baselines"]["lesion_area"]["auc"] == 1
    # Three test patients can be ranked correctly by chance, but their individual slices cannot.
    assert compute_slice_auc(tmp_path / "run", phantom_dataset) > 0.9
    assert "is not shown to beat the lesion area baseline" in (tmp_path / "run/report.html").read_text()
    shutil.rmtree(segmenter_directory)
    moved_run = shutil.move(tmp_path / "run", tmp_path / "moved")

    covid_jax.predict(phantom_dataset / "images/phantom_12.nii.gz", tmp_path / "out", classifier=moved_run)
    summary = json.loads((tmp_path / "out/phantom_12/summary.json").read_text())
    assert summary["covid_probability"] == pytest.approx(metrics["by_image"][0]["covid_probability"], abs=1e-5)
    assert [entry["name"] for entry in summary["slices"]] == [f"slice_{number}" for number in range(1, 6)]
    assert "What the classifier saw" in (tmp_path / "out/phantom_12/report.html").read_text()

    for _ in range(2):
        evaluation = covid_jax.evaluate(phantom_dataset, tmp_path / "scores", model=moved_run)
        assert evaluation["by_image"] == metrics["by_image"]
        monkeypatch.setattr(Segmenter, "__call__", None)  # the second evaluation must read cached masks
    assert covid_jax.compare(moved_run, tmp_path / "table")[0]["auc"] == 1


def test_the_segmenters_training_patients_are_excluded_from_testing(tiny_run, phantom_dataset, tmp_path):
    def train_classifier(name, test_indices):
        rows = read_csv(phantom_dataset / "manifest.csv")
        for index, row in enumerate(rows):
            split = "test" if index in test_indices else row["split"].replace("test", "train")
            row |= {"image": phantom_dataset / row["image"], "mask": "", "lung": "", "split": split}
        write_csv(manifest_path := tmp_path / f"{name}.csv", rows)
        overrides = {"data.source": manifest_path, "data.segmenter": tiny_run, "train.steps": 2}
        return covid_jax.train("cnn", tmp_path / name, SHORT_TRAINING | OVERRIDES_BY_CONFIG["cnn"] | overrides)

    with pytest.raises(UserError, match=r"too few others are left: phantom_00, phantom_02\. .*split_from"):
        train_classifier("rejected", {0, 2})
    metrics = train_classifier("filtered", {0, 13, 14})
    assert metrics["left_out"] == ["phantom_00"]
    assert len(metrics["by_image"]) == 2
    assert metrics["leaking"] is False


@pytest.mark.parametrize(
    ("labels", "message"), [(["covid"] * 2, "only one class"), (["ill", "well"], "one of: ill, well")]
)
def test_unusable_labels_are_rejected_before_training(labels, message, tmp_path):
    for index in range(2):
        save_image(tmp_path / f"{index}.png", make_noise_image(index))
    rows = [{"image": f"{index}.png", "label": label} for index, label in enumerate(labels)]
    write_csv(tmp_path / "manifest.csv", rows)
    with pytest.raises(UserError, match=message):
        covid_jax.train("cnn", tmp_path / "run", {"data.source": tmp_path})
