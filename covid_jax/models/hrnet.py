"""HRNetV2-W32 (Sun et al. 2019): parallel branches at four resolutions, with repeated multi-resolution fusion."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from covid_jax.models import layers
from covid_jax.models.layers import ConvBlock, Residual, scale_channels, upsample_bilinear, upsample_nearest


class ExchangeUnit(nn.Module):
    """Applies four residual blocks to each branch, then replaces each by the sum of all, resampled to its shape."""

    @nn.compact
    def __call__(self, branches: list[Array], *, train: bool) -> list[Array]:
        for _ in range(4):
            branches = [Residual(x.shape[-1])(x, train=train) for x in branches]

        def resample_branch(source: int, target: int) -> Array:
            x, features = branches[source], branches[target].shape[-1]
            if source > target:
                return upsample_nearest(ConvBlock(features, 1, linear=True)(x, train=train), 2 ** (source - target))
            for level in range(source + 1, target + 1):
                is_last = level == target
                x = ConvBlock(features if is_last else x.shape[-1], stride=2, linear=is_last)(x, train=train)
            return x

        levels = range(len(branches))
        sums = (sum(resample_branch(source, target) for source in levels) for target in levels)
        return [layers.prevent_fusion(nn.relu(x)) for x in sums]


class HRNet(layers.SegmentationNetwork):
    @nn.compact
    def __call__(self, image: Array, *, train: bool) -> Array:
        x = image
        for _ in range(2):
            x = ConvBlock(scale_channels(64, self.width), stride=2)(x, train=train)
        for _ in range(4):
            x = Residual(scale_channels(64, self.width), bottleneck=True)(x, train=train)
        branches = [ConvBlock(scale_channels(32, self.width))(x, train=train)]
        for level, unit_count in enumerate((1, 4, 3), start=1):  # the paper's stages 2, 3 and 4
            branches.append(ConvBlock(scale_channels(32 << level, self.width), stride=2)(x, train=train))
            for _ in range(unit_count):
                branches = ExchangeUnit()(branches, train=train)
            x = branches[-1]
        x = jnp.concatenate([upsample_bilinear(branch, branches[0]) for branch in branches], axis=-1)
        return upsample_bilinear(layers.logit_head(ConvBlock(x.shape[-1], 1)(x, train=train), self.outputs), image)
