"""The U-Net family: UNet, UNet++, VGG-UNet and the CPU-efficient FastUNet."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from covid_jax.models import layers
from covid_jax.models.layers import ConvBlock, ConvUp, SegmentationNetwork, logit_head, max_pool, scale_channels

# Per stage: each convolution's index in torchvision's `features`, and its channels.
VGG11_STAGES = ({0: 64}, {3: 128}, {6: 256, 8: 256}, {11: 512, 13: 512}, {16: 512, 18: 512})
VGG_DECODER_STAGES = ((512, 256), (512, 256), (512, 128), (256, 64), (128, 32))  # channels before and after upsampling
FAST_UNET_STAGES = ((16, 0), (32, 1), (64, 2), (96, 1), (128, 1))  # channels and residual blocks, at strides 2 to 32


def _apply_double_conv(x: Array, features: int, train: bool) -> Array:
    # The outer block is constructed first, so it has the lower index in the parameter paths.
    return ConvBlock(features)(ConvBlock(features)(x, train=train), train=train)


def _encode_image(x: Array, base_channels: int, width: float, train: bool) -> list[Array]:
    """Returns the feature maps at strides 1, 2, 4, 8 and 16."""
    levels = []
    for depth in range(5):
        x = _apply_double_conv(max_pool(x) if depth else x, scale_channels(base_channels << depth, width), train)
        levels.append(x)
    return levels


def _decode_level(skips: list[Array], deeper: Array, train: bool) -> Array:
    features = skips[0].shape[-1]
    x = jnp.concatenate([*skips, ConvUp(features, 2, bias=0.0)(deeper)], axis=-1)
    return _apply_double_conv(x, features, train)


class UNet(SegmentationNetwork):
    """UNet (Ronneberger et al. 2015) with its 23 convolutions, here padded and with batch normalisation."""

    size_divisor = 16

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        *skips, x = _encode_image(x, 64, self.width, train)
        for skip in reversed(skips):
            x = _decode_level([skip], x, train)
        return logit_head(x, self.outputs)


class UNetPlusPlus(SegmentationNetwork):
    """UNet++ (Zhou et al. 2018): dense skip connections. Sows the top level's inner logits for deep supervision."""

    size_divisor = 16

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        levels = [[node] for node in _encode_image(x, 32, self.width, train)]
        for column in range(1, 5):
            for depth in range(5 - column):
                levels[depth].append(_decode_level(levels[depth], levels[depth + 1][column - 1], train))
        *inner_logits, logits = (logit_head(node, self.outputs) for node in levels[0][1:])
        self.sow("heads", "inner", inner_logits)
        return logits


class VGG11(nn.Module):
    """VGG-11's convolutions. Maps normalised RGB to each stage's feature map, before its pooling."""

    width: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        feature_maps = []
        for depth, stage in enumerate(VGG11_STAGES):
            x = max_pool(x) if depth else x
            for index, channels in stage.items():
                x = nn.relu(layers.Conv(scale_channels(channels, self.width), bias=0.0, name=f"conv{index}")(x))
            feature_maps.append(x)
        return feature_maps


class VggUNet(SegmentationNetwork):
    """VGG-UNet (TernausNet, Iglovikov and Shvets 2018): a U-Net whose encoder is VGG-11."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        skips = VGG11(self.width, name="encoder")(layers.normalize_imagenet(x))
        x = max_pool(skips[-1])
        for skip, (hidden_channels, out_channels) in zip(reversed(skips), VGG_DECODER_STAGES, strict=True):
            x = ConvBlock(scale_channels(hidden_channels, self.width))(x, train=train)
            x = jnp.concatenate([nn.relu(ConvUp(scale_channels(out_channels, self.width), bias=0.0)(x)), skip], axis=-1)
        return logit_head(ConvBlock(scale_channels(32, self.width))(x, train=train), self.outputs)

    def get_timm_names(self) -> dict[str, str]:
        """Maps the path of each pretrained layer to its name in timm's checkpoint."""
        return {f"encoder/conv{index}": f"features.{index}" for stage in VGG11_STAGES for index in stage}


class FastUNet(SegmentationNetwork):
    """A residual U-Net designed for CPUs: no layer runs at full resolution, and most work is in wide layers."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        x = 4 * x - 2
        skips = []
        for channels, block_count in FAST_UNET_STAGES:
            x = ConvBlock(scale_channels(channels, self.width), 4, 2)(x, train=train)
            for _ in range(block_count):
                x = layers.Residual(x.shape[-1])(x, train=train)
            skips.append(x)
        for skip in reversed(skips[:-1]):
            x = nn.relu(layers.Norm()(ConvUp(skip.shape[-1], 2)(x), train=train) + skip)
            x = ConvBlock(x.shape[-1])(x, train=train)
        return ConvUp(self.outputs, bias=layers.LESION_PRIOR_LOGIT, kernel_init=nn.initializers.normal(0.02))(x)
