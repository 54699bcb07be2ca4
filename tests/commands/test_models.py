"""Model selection (ensembles, checkpoints, custom networks), and the Python API's documentation."""

import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

import covid_jax
from covid_jax import UserError, registry
from covid_jax.ct.scan import Volume
from covid_jax.inference.segmenter import Segmenter, load_ensemble_weights
from covid_jax.runs.weights import load_weights
from covid_jax.settings import load_config
from tests.builders import REPOSITORY_ROOT, make_tiny_overrides

DOC_EXAMPLES = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/extending.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def custom_run(phantom_dataset, tmp_path_factory):
    """Trains the custom network of docs/extending.md. Returns its config path, run directory and metrics."""
    directory = tmp_path_factory.mktemp("custom")
    config_path, run_directory = directory / "mine.py", directory / "run"
    (directory / "lab.py").write_text(DOC_EXAMPLES[0])
    config_path.write_text(DOC_EXAMPLES[1])
    overrides = make_tiny_overrides(
        phantom_dataset, 90, train__validations=3, train__keep_weights=True, model__width=1.0
    )
    return config_path, run_directory, covid_jax.train(config_path, run_directory, overrides)


def test_a_custom_network_learns_and_loads_only_with_its_config(custom_run, phantom_dataset, tmp_path, monkeypatch):
    config_path, run_directory, metrics = custom_run
    assert metrics["dice"] > 0.3
    for name in list(registry.CUSTOM_NETWORKS):
        monkeypatch.delitem(registry.CUSTOM_NETWORKS, name)
    with pytest.raises(UserError, match="the config that defines it"):
        covid_jax.evaluate(phantom_dataset, tmp_path, model=run_directory)
    evaluation = covid_jax.evaluate(phantom_dataset, tmp_path, model=run_directory, config=config_path)
    assert evaluation["dice"] == metrics["dice"]
    assert evaluation["volume_error"] == metrics["volume_error"]


def test_a_network_is_imported_from_the_config_directory(tmp_path):
    (tmp_path / "lab_networks.py").write_text("class Net: pass")
    (tmp_path / "config.py").write_text((REPOSITORY_ROOT / "configs/unet.py").read_text())
    load_config(str(tmp_path / "config.py"), {"model.name": "lab_networks.Net"})
    assert registry.CUSTOM_NETWORKS["lab_networks.Net"].__module__ == "lab_networks"
    assert str(tmp_path) not in sys.path


def test_any_validated_step_can_be_exported(custom_run, tmp_path):
    _, run_directory, metrics = custom_run
    for validation in metrics["training"]["validations"]:
        covid_jax.export(run_directory, tmp_path / "model.safetensors", step=validation["step"])
        exported = load_weights(tmp_path / "model.safetensors")
        assert exported.validation.step == validation["step"]
        assert exported.validation.score == validation["score"]
    last = load_weights(run_directory, "last")
    assert last.model_id == exported.model_id
    assert last.validation == exported.validation
    with pytest.raises(UserError, match="30, 60, 90, last"):
        load_weights(run_directory, 45)


def test_an_ensemble_averages_probabilities_and_thresholds(
    custom_run, tiny_run, chest_phantom, phantom_dataset, tmp_path
):
    config_path, run_directory, _ = custom_run
    scan = Volume(chest_phantom.hu, chest_phantom.grid)
    members = load_ensemble_weights([run_directory, tiny_run, run_directory], config=config_path)
    ensemble_probability, *member_probabilities = (scan.create_empty_mask() for _ in range(3))
    for member, probability in zip(members, member_probabilities, strict=True):
        Segmenter(member, threshold=0.3)(scan, probability)
    masks = Segmenter(*members, threshold=0.3)(scan, ensemble_probability)
    assert np.abs(ensemble_probability - np.mean(member_probabilities, axis=0)).max() <= 0.5
    assert (ensemble_probability[masks["lesion"] == 1] > 76).all()

    metrics = covid_jax.evaluate(
        phantom_dataset, tmp_path, model=[run_directory, tiny_run], config=config_path, split="all"
    )
    thresholds = [member.validation.cuts["lesion"].threshold for member in members]
    assert metrics["threshold"] == pytest.approx(np.mean(thresholds))
    assert metrics["config"] == "mine+unet ensemble of 2"
    assert len(metrics["left_out"]) == 12


def test_the_documented_training_loop_reduces_the_loss():
    (example,) = (example for example in DOC_EXAMPLES if "task.train_step" in example)
    losses = subprocess.check_output([sys.executable, "-c", example], cwd=REPOSITORY_ROOT, text=True).split()
    assert float(losses[-1]) < float(losses[0])


@pytest.mark.parametrize("name", sorted(set(covid_jax.__all__) - {"UserError"}))
def test_the_python_reference_has_the_signature_of_every_public_function(name):
    signature = inspect.signature(getattr(covid_jax, name))
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    expected = f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    assert expected in " ".join((REPOSITORY_ROOT / "docs/python.md").read_text().split())
