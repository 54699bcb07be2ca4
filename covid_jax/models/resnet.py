"""ResNets (He et al. 2016): the encoder, and the classifier and the U-Net that are built on it."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from covid_jax.errors import UserError
from covid_jax.models import layers
from covid_jax.models.layers import ConvBlock, ConvUp, Residual, SegmentationNetwork, scale_channels


class Architecture(NamedTuple):
    block_counts: tuple[int, ...]  # of the stages at strides 4, 8, 16 and 32
    bottleneck: bool = False


ARCHITECTURES = {
    "resnet18": Architecture((2, 2, 2, 2)),
    "resnet34": Architecture((3, 4, 6, 3)),
    "resnet50": Architecture((3, 4, 6, 3), bottleneck=True),
}
DECODER_CHANNELS = (128, 64, 32, 16)  # at strides 16 to 2


class ResNetEncoder(nn.Module):
    """Maps (N, H, W, C) inputs in [0, 1] to a list of five feature maps, at strides 2, 4, 8, 16 and 32.

    Input channel 0 is expanded to RGB. Further channels, such as a mask or neighbouring slices, are appended to those.
    """

    architecture: str = "resnet18"  # a key of ARCHITECTURES
    width: float = 1.0

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> list[Array]:
        block_counts, bottleneck = _get_architecture(self.architecture)
        x = ConvBlock(scale_channels(64, self.width), 7, 2, name="stem")(layers.normalize_imagenet(x), train=train)
        feature_maps, x = [x], layers.max_pool_3x3(x)
        for stage, block_count in enumerate(block_counts):
            for block in range(block_count):
                stride = 2 if stage and not block else 1
                x = Residual(scale_channels(64 << stage, self.width), stride, bottleneck=bottleneck)(x, train=train)
            feature_maps.append(x)
        return feature_maps


def get_encoder_timm_names(architecture: str, prefix: str = "") -> dict[str, str]:
    """Maps the path of each layer of a `ResNetEncoder`, after `prefix`, to its name in timm's checkpoint."""
    block_counts, bottleneck = _get_architecture(architecture)
    main_branch = ["ConvBlock_0/", "ConvBlock_1/", ""] if bottleneck else ["ConvBlock_0/", ""]
    modules = {"stem/": ("conv1", "bn1")}
    blocks = [(stage, block) for stage, block_count in enumerate(block_counts) for block in range(block_count)]
    for index, (stage, block) in enumerate(blocks):
        path, name = f"Residual_{index}/", f"layer{stage + 1}.{block}"
        for number, module in enumerate(main_branch, start=1):
            modules[path + module] = f"{name}.conv{number}", f"{name}.bn{number}"
        if not block and (stage or bottleneck):
            modules[f"{path}ConvBlock_{len(main_branch) - 1}/"] = f"{name}.downsample.0", f"{name}.downsample.1"
    return {
        prefix + path + layer: name
        for path, names in modules.items()
        for layer, name in zip(("Conv_0", "Norm_0"), names, strict=True)
    }


def _get_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise UserError(f"Unknown encoder '{name}' in model.encoder: expected one of {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


class ResNet18(nn.Module):
    """The network of `fast_classifier`. Returns (batch, 1) logits."""

    size_divisor: ClassVar[int] = 32

    width: float = 1.0

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        encoder = ResNetEncoder("resnet18", self.width)
        nn.share_scope(self, encoder)  # released checkpoints have the encoder's parameters at the top level
        x = encoder(x, train=train)[-1]
        return nn.Dense(1, dtype=x.dtype, kernel_init=nn.initializers.normal(0.01))(x.mean(axis=(1, 2)))

    def get_timm_names(self) -> dict[str, str]:
        """Maps the path of each pretrained layer to its name in timm's checkpoint."""
        return get_encoder_timm_names("resnet18")


class ResNetUNet(SegmentationNetwork):
    """A U-Net on a ResNet. Its decoder has one convolution per level, so most of the work is in pretrained layers."""

    encoder: str = "resnet18"

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        *skips, x = ResNetEncoder(self.encoder, self.width, name="resnet")(x, train=train)
        for skip, channels in zip(reversed(skips), DECODER_CHANNELS, strict=True):
            features = scale_channels(channels, self.width)
            x = ConvBlock(features)(jnp.concatenate([ConvUp(features, 2)(x), skip], axis=-1), train=train)
        return ConvUp(self.outputs, bias=layers.LESION_PRIOR_LOGIT, kernel_init=nn.initializers.normal(0.02))(x)

    def get_timm_names(self) -> dict[str, str]:
        """Maps the path of each pretrained layer to its name in timm's checkpoint."""
        return get_encoder_timm_names(self.encoder, "resnet/")
