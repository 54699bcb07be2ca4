"""The networks: Flax modules called as `(x, *, train)` on NHWC inputs in [0, 1], which return logits.

With a `patch` section in the config, the inputs are NDHWC. A network whose loss needs further outputs sows them
into the "heads" collection.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from covid_jax.data.targets import get_channel_names, get_targets
from covid_jax.errors import UserError, format_list
from covid_jax.models.capsnet import CapsNet
from covid_jax.models.cnn import CNN
from covid_jax.models.hrnet import HRNet
from covid_jax.models.pix2pix import CganUNet
from covid_jax.models.pspnet import PSPNet
from covid_jax.models.resnet import ResNet18, ResNetUNet
from covid_jax.models.segnet import SegNet
from covid_jax.models.unet import FastUNet, UNet, UNetPlusPlus, VggUNet
from covid_jax.models.unet3d import UNet3D
from covid_jax.registry import CUSTOM_NETWORKS

SEGMENTERS: dict[str, type[nn.Module]] = {
    "cgan_unet": CganUNet,
    "unet": UNet,
    "unetpp": UNetPlusPlus,
    "segnet": SegNet,
    "pspnet": PSPNet,
    "hrnet": HRNet,
    "vgg_unet": VggUNet,
    "resnet_unet": ResNetUNet,
    "fast_unet": FastUNet,
    "unet3d": UNet3D,
}
CLASSIFIERS: dict[str, type[nn.Module]] = {"cnn": CNN, "capsnet": CapsNet, "resnet18": ResNet18}
NETWORKS = SEGMENTERS | CLASSIFIERS
OPTIONAL_FIELDS = ("width", "outputs")  # a custom network need not declare these while their value is 1


def build(config: Mapping[str, Any]) -> nn.Module:
    """Returns the network that `config.model.name` names, with the other keys of `config.model` as its fields.

    A segmenter's `outputs` is the number of classes in the config's targets. Inputs may have any number of channels.
    """
    kwargs = dict(config["model"])
    name = kwargs.pop("name")
    network_class = (NETWORKS | CUSTOM_NETWORKS).get(name)
    if network_class is None:
        raise UserError(
            f"Unknown network '{name}' in model.name: expected one of {', '.join(NETWORKS)}. To load a model with a "
            "custom network, give the config that defines it as --config."
        )
    if config["task"] != "classification":
        kwargs["outputs"] = len(get_channel_names(get_targets(config)))
    fields = {field.name for field in dataclasses.fields(network_class)}
    kwargs = {key: value for key, value in kwargs.items() if key in fields or key not in OPTIONAL_FIELDS or value != 1}
    if unknown_keys := [f"model.{key}" for key in sorted(kwargs.keys() - fields)]:
        raise UserError(f"The network {name} does not accept {format_list(unknown_keys)}. Start from its own config.")
    return network_class(**kwargs)
