"""Base configs with the default of every key. docs/configuration.md explains the keys."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

PAPER_ADAM = {"name": "adam", "rate": 1e-4, "beta1": 0.5, "beta2": 0.999, "weight_decay": 0.0, "schedule": "constant"}


def base(name: str, task: str, **model: object) -> ConfigDict:
    """Returns the keys that all tasks share. `model` becomes the network's constructor arguments."""
    config = ConfigDict({"name": name, "task": task, "seed": 0, "model": {"width": 1.0, **model}})
    config.start_from = placeholder(str)  # a run directory, an exported model or "bundled", to fine-tune
    config.data = {
        "source": "phantom",
        "split_by": "patient",
        "fold": placeholder(int),
        "folds": placeholder(int),
        "split_from": placeholder(str),  # a run directory, whose patients keep their splits
        "to_hu": placeholder(str),
        "orientation": placeholder(str),
    }
    config.optimizer = PAPER_ADAM | {"rate": 1e-3, "beta1": 0.9, "schedule": "decay"}
    config.train = {
        "steps": 20_000,
        "minutes": placeholder(float),
        "batch_size": placeholder(int),
        "device_batch": 4,
        "positive_share": 0.85,  # fraction of sampled slices with a lesion or the positive label
        "patient_balance": 0.7,  # 0 samples slices uniformly, 1 samples patients uniformly
        "average": 0.0,  # horizon of the weights' moving average, as a fraction of the steps so far
        "validations": 8,
        "checkpoint_minutes": 10.0,
        "checkpoint_steps": 20_000,
        "keep_weights": placeholder(bool),  # keeps a checkpoint from every validation
        "fine_tune": True,  # with start_from; False only initializes the weights
    }
    config.augment = {"rotation": 15.0, "shear": 0.1, "zoom": (0.9, 1.35), "flip": True}
    config.phantom = {"train": {"minutes": 1.5, "validations": 4}}  # overrides for data.source=phantom
    return config


def segmenter(name: str, network: str, **model: object) -> ConfigDict:
    """Returns the config `name`, which trains `network` on lesion masks with cross-entropy and Dice loss."""
    config = base(name, "supervised", **model)
    config.model.name = network
    config.data.lesion_values = placeholder(str)
    config.preprocess = {"size": 256, "clahe": True, "crop": True, "min_max": True, "cleaning": "none"}
    config.preprocess.context_mm, config.speck_ml = placeholder(float), placeholder(float)
    config.preprocess.update(level_air=placeholder(bool), slice_offsets_mm=placeholder(tuple))
    config.loss = {"cross_entropy": 1.0, "dice": 1.0, "l1": 0.0, "weight_map": False, "even_dice": placeholder(bool)}
    # Each further key under `loss` adds a segmentation target, with a weight relative to the lesion's loss.
    config.loss.update(lung=placeholder(float), kinds=placeholder(float), effusion=placeholder(float))
    return config


def published_segmenter(name: str) -> ConfigDict:
    """Returns `segmenter(name, name)` with 64-pixel phantoms: at full size a slice takes seconds on a CPU."""
    config = segmenter(name, name)
    config.phantom.preprocess = {"size": 64}
    return config


def classifier(name: str, network: str, **model: object) -> ConfigDict:
    """Returns the config `name`, which trains `network` to classify the masks that a segmenter generates."""
    config = base(name, "classification", **model)
    config.model.name = network
    config.data.update(segmenter=placeholder(str), input="mask", positive_label="covid")
    config.preprocess = {"size": 256, "clahe": False, "crop": True, "min_max": False, "cleaning": "none"}
    config.augment.update(zoom=(0.9, 1.15), flip=False, blur=1.5)
    # 150 epochs of the paper's 2,482 images, of which 70% are for training.
    config.train.update(steps=16_000, device_batch=16, positive_share=0.5, patient_balance=0.5)
    config.phantom.preprocess = {"size": 128}
    config.phantom.train.minutes = 1.0
    return config


def against_patchgan(config: ConfigDict, name: str) -> ConfigDict:
    """Converts a segmenter's `config` to Ngong and Baykan's GAN: adversarial loss + 100 * (L1 + its mask loss)."""
    config.name, config.task = name, "adversarial"
    config.loss.update(cross_entropy=100 * config.loss.cross_entropy, dice=100 * config.loss.dice, l1=100.0)
    for term in config.get("custom_losses", {}).values():
        term.weight = 100 * term.get("weight", 1.0)
    config.adversary = {
        "weight": 1.0,
        "noise": 0.2,
        "label_smoothing": 0.1,
        "l2": 1e-4,
        "init_deviation": 0.002,
        "optimizer": PAPER_ADAM,
    }
    return config
