"""Ngong and Baykan's CNN classifier, on the whole input or on its patches (PatchCNN)."""

import flax.linen as nn
import jax
from jax import Array

from covid_jax.models.layers import ConvBlock, max_pool, scale_channels


def aggregate_votes(logits: Array) -> Array:
    """Reduces (batch, patches) `logits` to (batch,) probabilities: (votes + mean probability) / (patches + 1).

    The result exceeds 0.5 if most patches are positive, and the mean probability breaks a tie.
    """
    mean, patch_count = jax.nn.sigmoid(logits).mean(axis=-1), logits.shape[-1]
    return mean if patch_count == 1 else ((logits > 0).sum(axis=-1) + mean) / (patch_count + 1)


class CNN(nn.Module):
    """Maps square inputs to (batch, patches) logits, in row-major order."""

    width: float = 1.0
    patch: int | None = None  # patch size in pixels, or None for the whole input

    @property
    def size_divisor(self) -> int:
        return self.patch or 32

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        batch_size, size, _, channels = x.shape
        patch_size = self.patch or size
        x = x.reshape(batch_size, size // patch_size, patch_size, size // patch_size, patch_size, channels)
        x = x.swapaxes(2, 3).reshape(-1, patch_size, patch_size, channels)
        for features in (16, 32, 64, 128, 128):
            x = ConvBlock(scale_channels(features, self.width))(x, train=train)
            x = max_pool(x) if x.shape[1] > 1 else x  # a 16x16 patch is one pixel after four poolings
        x = x.reshape(x.shape[0], -1)
        for features in (128, 64):
            x = nn.relu(nn.Dense(scale_channels(features, self.width), dtype=x.dtype)(x))
            x = nn.Dropout(0.3, deterministic=not train)(x)
        return nn.Dense(1, dtype=x.dtype)(x).reshape(batch_size, -1)
