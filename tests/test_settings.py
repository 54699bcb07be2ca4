import dataclasses
import importlib
import re

import pytest

from covid_jax import UserError
from covid_jax.configs import common
from covid_jax.data.augmentation import Augmentation
from covid_jax.settings import describe_phantom_scaling, flatten_config, list_packaged_configs, load_config
from tests.builders import REPOSITORY_ROOT


@pytest.mark.parametrize(
    ("overrides", "expected_steps", "expected_minutes"),
    [
        ({}, 600, None),
        ({"train.steps": "7"}, 7, None),
        ({"train.minutes": "2"}, None, 2.0),
        ({"data.source": "scans"}, 130_800, None),
        ({"data.source": "scans", "train.minutes": "30"}, None, 30.0),
    ],
)
def test_run_length_override_replaces_the_default(overrides, expected_steps, expected_minutes):
    config = load_config("cgan", overrides)
    assert config.train.steps == expected_steps
    assert config.train.minutes == expected_minutes


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.rate", "3e-3", 0.003),
        ("model.width", "2", 2.0),
        ("train.batch_size", "8", 8),
        ("augment.flip", "false", False),
        ("train.keep_weights", "True", True),
        ("augment.zoom", "0.8,1.2", (0.8, 1.2)),
        ("augment.zoom", "(0.8, 1.2)", (0.8, 1.2)),
        ("data.lesion_values", "1,2", "1,2"),
        ("loss.l1", "None", None),
        ("augment.scanner", "0.5", 0.5),  # augmentations that the config does not list
        ("augment.crop", "64", 64),
        ("augment.air", "0.1,0.2", (0.1, 0.2)),
    ],
)
def test_override_is_parsed_by_the_type_of_its_key(key, text, expected):
    actual = load_config("unet", {key: text})[key]
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("augment.zoom", "1.2", "a minimum and a maximum"),
        ("augment.zoom", "wide", "a minimum and a maximum"),
        ("augment.flip", "maybe", "type bool, not 'maybe'"),
        ("loss.dice", "nan", "must be finite"),
        ("train.average", "None", "from 0 to 1"),
        ("train", "3", "no key 'train'"),
    ],
)
def test_invalid_override_is_rejected(key, text, message):
    with pytest.raises(UserError, match=message):
        load_config("unet", {key: text})


def test_list_in_a_custom_config_can_be_overridden(tmp_path):
    path = tmp_path / "custom.py"
    path.write_text("from covid_jax.configs import common\nget_config = lambda: common.segmenter('a', 'b', rates=[1])")
    assert load_config(str(path), {"model.rates": "[2, 4]"}).model.rates == [2, 4]


def test_override_takes_precedence_over_phantom_defaults():
    assert load_config("vgg_unet", {"pretrained": "vgg.safetensors"}).pretrained == "vgg.safetensors"


def test_phantom_scaling_is_described_and_spares_real_data():
    description = describe_phantom_scaling("cgan", load_config("cgan"))
    assert "model.width=0.125 (full scale: 1.0)" in description
    assert "optimizer.rate=0.002 (full scale: 0.0001)" in description
    assert "train.steps=600 (full scale: 130800)" in description
    assert load_config("cgan", {"data.source": "scans"}).model.width == 1.0


@pytest.mark.parametrize("name", list_packaged_configs())
def test_packaged_config_loads_by_name_and_by_path_and_needs_no_download_for_phantoms(name):
    config = load_config(name)
    assert config.to_dict() == load_config(str(REPOSITORY_ROOT / f"configs/{name}.py")).to_dict()
    assert config.name == name
    assert config.get("pretrained") is None


def test_reference_lists_every_key_with_its_default():
    segmenter = flatten_config(common.segmenter("a", "b").to_dict())
    classifier = flatten_config(common.classifier("a", "b").to_dict())
    augmentation = {f"augment.{key}": value for key, value in dataclasses.asdict(Augmentation()).items()}
    packaged = {}
    for name in list_packaged_configs():
        packaged |= flatten_config(importlib.import_module(f"covid_jax.configs.{name}").get_config().to_dict())
    expected = {}
    for key, fallback in (packaged | augmentation).items():
        defaults = [base[key] for base in (segmenter, classifier) if key in base] or [fallback]
        if key in augmentation and key not in segmenter:
            defaults.insert(0, fallback)
        if not key.startswith("phantom."):
            expected[key] = " / ".join(f"`{default}`" for default in dict.fromkeys(defaults))
    expected |= dict.fromkeys(["name", "task", "model.name", "pretrained"], "per config")

    reference = (REPOSITORY_ROOT / "docs/configuration.md").read_text()
    assert dict(re.findall(r"^\| `([\w.]+)` \| (.+?) \|", reference, re.MULTILINE)) == expected
