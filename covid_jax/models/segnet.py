"""SegNet (Badrinarayanan et al. 2017): a VGG-16 encoder, and a symmetric decoder that upsamples by max unpooling."""

import flax.linen as nn
from jax import Array

from covid_jax.models import layers
from covid_jax.models.layers import ConvBlock, scale_channels

VGG16_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels, convolutions


class SegNet(layers.SegmentationNetwork):
    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        pooling_indices = []
        for channels, conv_count in VGG16_STAGES:
            for _ in range(conv_count):
                x = ConvBlock(scale_channels(channels, self.width))(x, train=train)
            pooling_indices.append(layers.max_pool_with_indices(x)[1])
            x = layers.max_pool(x)
        for stage in reversed(range(len(VGG16_STAGES))):
            x = layers.max_unpool(x, pooling_indices[stage])
            for _ in range(VGG16_STAGES[stage][1] - 1):
                x = ConvBlock(x.shape[-1])(x, train=train)
            if stage:
                x = ConvBlock(pooling_indices[stage - 1].shape[-1])(x, train=train)
        return layers.logit_head(x, self.outputs, size=3)
