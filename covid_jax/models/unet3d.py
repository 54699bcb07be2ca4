"""A residual 3D U-Net with deep supervision, built from 2D layers.

Activations are (batch * slices, H, W, C). A 3D convolution is a 2D one over three adjacent slices, concatenated as
channels. On a CPU that is five times faster than XLA's 3D convolution, and it reuses the tuned 2D implementations.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from covid_jax.models import layers
from covid_jax.models.layers import Conv, ConvBlock, ConvUp, Norm, SegmentationNetwork, scale_channels

UNET3D_STAGES = ((16, 0), (32, 1), (64, 2), (96, 1))  # channels and residual blocks, at in-plane strides 2 to 16


def stack_adjacent_slices(x: Array, batch_size: int, stride: int = 1) -> Array:
    """Concatenates every `stride`-th slice of `x` with its two neighbours as channels. Each volume is zero-padded."""
    padded = jnp.pad(x.reshape(batch_size, -1, *x.shape[1:]), ((0, 0), (1, 1), (0, 0), (0, 0), (0, 0)))
    taps = [padded[:, start : start + x.shape[0] // batch_size : stride] for start in range(3)]
    return layers.prevent_fusion(lax.collapse(jnp.concatenate(taps, axis=-1), 0, 2))


class UNet3D(SegmentationNetwork):
    """Maps (N, slices, H, W, C) to (N, slices, H, W, `outputs`) logits, and sows those of two coarser stages.

    As in nnU-Net, the slice axis is treated by its spacing. The first `planar_stages` downsample only H and W, and a
    stage whose pixels are much finer than the slice spacing has 1x3x3 kernels.
    """

    size_divisor = 2 ** len(UNET3D_STAGES)

    planar_stages: int = 1  # at least 1

    @property
    def depth_divisor(self) -> int:
        """The number of slices must be divisible by it."""
        return 2 ** max(len(UNET3D_STAGES) - self.planar_stages, 0)

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        batch_size, depth, height, width, _ = x.shape

        def stack_taps(x: Array, stage: int, stride: int = 1) -> Array:
            return stack_adjacent_slices(x, batch_size, stride) if stage >= self.planar_stages - 2 else x

        def restore_volumes(logits: Array) -> Array:
            logits = layers.upsample_nearest(logits, height // logits.shape[1])
            volumes = logits.reshape(batch_size, -1, height, width, self.outputs)
            return volumes.repeat(depth // volumes.shape[1], axis=1)

        x, skips = 4 * lax.collapse(x, 0, 2) - 2, []
        for stage, (channels, block_count) in enumerate(UNET3D_STAGES):
            features, slice_stride = scale_channels(channels, self.width), 1 if stage < self.planar_stages else 2
            x = ConvBlock(features, 4, 2)(stack_taps(x, stage, slice_stride), train=train)
            for _ in range(block_count):
                y = ConvBlock(features)(stack_taps(x, stage), train=train)
                y = Norm(initial_scale=0.2)(Conv(features)(stack_taps(y, stage)), train=train)
                x = layers.prevent_fusion(nn.relu(x + y))
            skips.append(x)
        for stage, skip in reversed(list(enumerate(skips[:-1]))):
            # A 2x2x2 transposed convolution is a 2D one for each of the two output slices.
            upsampled = [ConvUp(skip.shape[-1], 2)(x) for _ in range(skip.shape[0] // x.shape[0])]
            x = nn.relu(Norm()(jnp.concatenate(upsampled, axis=1).reshape(skip.shape), train=train) + skip)
            x = ConvBlock(skip.shape[-1])(stack_taps(x, stage), train=train)
            if stage:
                self.sow("heads", f"stage{stage}", restore_volumes(layers.logit_head(x, self.outputs)))
        head = ConvUp(self.outputs, bias=layers.LESION_PRIOR_LOGIT, kernel_init=nn.initializers.normal(0.02))
        return restore_volumes(head(x))
