"""The generator and discriminator of Ngong and Baykan's cGAN, which follow pix2pix (Isola et al. 2017)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from covid_jax.models.layers import Conv, ConvUp, Norm, SegmentationNetwork, scale_channels


class CganUNet(SegmentationNetwork):
    """The generator: a U-Net of eight 4x4 stride-2 convolutions and their transposes."""

    size_divisor = 256

    init_deviation: float = 0.02  # standard deviation of the initial kernels
    output_bias: float = -3.0  # initial value
    per_slice: bool = False  # instance normalisation instead of batch normalisation

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        init = nn.initializers.normal(self.init_deviation)
        skips = []
        for depth, channels in enumerate((64, 128, 256, 512, 512, 512, 512)):
            x = Conv(scale_channels(channels, self.width), 4, 2, bias=None if depth else 0.0, kernel_init=init)(x)
            x = nn.leaky_relu(Norm(self.per_slice)(x, train=train) if depth else x, negative_slope=0.2)
            skips.append(x)
        x = nn.relu(Conv(x.shape[-1], 4, 2, bias=0.0, kernel_init=init)(x))
        for depth, skip in enumerate(reversed(skips)):
            x = Norm(self.per_slice)(ConvUp(skip.shape[-1], kernel_init=init)(x), train=train)
            if depth < 3:
                x = nn.Dropout(0.5, deterministic=not train)(x)
            x = nn.relu(jnp.concatenate([x, skip], axis=-1))
        return ConvUp(self.outputs, bias=self.output_bias, kernel_init=init)(x)


class PatchGAN(nn.Module):
    """The discriminator: maps an image and a mask, concatenated as channels, to one logit per 70x70 patch."""

    width: float = 1.0
    init_deviation: float = 0.002

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        init = nn.initializers.normal(self.init_deviation)
        for channels, stride in ((64, 2), (128, 2), (256, 2), (512, 1)):
            x = Conv(scale_channels(channels, self.width), 4, stride, kernel_init=init)(x)
            x = nn.leaky_relu(Norm()(x, train=train), negative_slope=0.2)
        return Conv(1, 4, bias=0.0, kernel_init=init)(x)
