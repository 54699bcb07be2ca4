"""This project's classifier, tuned for AUC per minute of training: an ImageNet ResNet-18 on the image and its mask."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.classifier("fast_classifier", "resnet18")
    config.data.input = "both"
    config.pretrained = "timm/resnet18.a1_in1k"
    config.preprocess.size = 192
    # Intensity augmentation keeps the network from using the CT window as a shortcut to the class.
    config.augment.update(flip=True, blur=0.0, zoom=(0.9, 1.3), scanner=0.6, gamma=0.35)
    config.train.update(steps=1_000, average=0.2)
    config.phantom.pretrained = None
    return config
