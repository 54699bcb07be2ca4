"""PSPNet (Zhao et al. 2017): a dilated ResNet-50 with output stride 8, then pyramid pooling."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from covid_jax.models import layers
from covid_jax.models.layers import Conv, ConvBlock, Residual, logit_head, scale_channels, upsample_bilinear

STAGES = ((64, 3, 1, 1), (128, 4, 2, 1), (256, 6, 1, 2), (512, 3, 1, 4))  # channels, blocks, stride, dilation
PYRAMID_BINS = (1, 2, 3, 6)


class PSPNet(layers.SegmentationNetwork):
    """Sows auxiliary logits from the third stage, for deep supervision."""

    size_divisor = 8

    @nn.compact
    def __call__(self, image: Array, *, train: bool) -> Array:
        def apply_head(x: Array, channels: int) -> Array:
            x = ConvBlock(scale_channels(channels, self.width))(x, train=train)
            x = nn.Dropout(0.1, (1, 2), deterministic=not train)(x)
            return upsample_bilinear(logit_head(x, self.outputs), image)

        x = image
        for channels, stride in ((64, 2), (64, 1), (128, 1)):
            x = ConvBlock(scale_channels(channels, self.width), stride=stride)(x, train=train)
        x, feature_maps = layers.max_pool_3x3(x), []
        for channels, block_count, stride, dilation in STAGES:
            features = scale_channels(channels, self.width)
            for index in range(block_count):
                x = Residual(features, 1 if index else stride, dilation, bottleneck=True)(x, train=train)
            feature_maps.append(x)
        pyramid, features = [x], x.shape[-1] // len(PYRAMID_BINS)
        for bins in PYRAMID_BINS:
            y = layers.adaptive_average_pool(x, bins)
            # At batch size 1, batch normalisation would make the single bin a constant.
            y = nn.relu(Conv(features, 1, bias=0.0)(y)) if bins == 1 else ConvBlock(features, 1)(y, train=train)
            pyramid.append(upsample_bilinear(y, x))
        self.sow("heads", "auxiliary", apply_head(feature_maps[-2], 256))
        return apply_head(jnp.concatenate(pyramid, axis=-1), 512)
