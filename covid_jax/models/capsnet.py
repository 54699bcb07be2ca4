"""CapsNet (Sabour et al. 2017), with two class capsules and a decoder that reconstructs the input."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from covid_jax.models.layers import Conv, ConvBlock, scale_channels


def _compute_lengths(capsules: Array) -> Array:
    return jnp.sqrt(jnp.sum(capsules**2, axis=-1) + 1e-9)


def _squash_capsules(capsules: Array) -> Array:
    """Rescales each vector on the last axis from length s to s^2 / (1 + s^2)."""
    lengths = _compute_lengths(capsules)[..., None]
    return capsules * lengths / (1 + lengths**2)


def route_by_agreement(votes: Array, iterations: int = 3) -> Array:
    """Routes (batch, input capsules, classes, dimensions) `votes` to (batch, classes, dimensions) class capsules."""

    def combine_votes(logits: Array) -> Array:
        return _squash_capsules(jnp.sum(jax.nn.softmax(logits, axis=-1)[..., None] * votes, axis=1))

    def update_logits(_: int, logits: Array) -> Array:
        return logits + jnp.sum(votes * combine_votes(logits)[:, None], axis=-1)

    return combine_votes(lax.fori_loop(0, iterations - 1, update_logits, jnp.zeros_like(votes[..., 0])))


class CapsNet(nn.Module):
    """Returns (batch, 1) logits, the log ratio of the class capsules' lengths. Sows the terms of its loss."""

    size_divisor: ClassVar[int] = 28

    width: float = 1.0
    stem: int = 0  # number of stride-2 layers that first downsample an input larger than 28x28

    @nn.compact
    def __call__(self, image: Array, *, train: bool) -> Array:
        x = image
        for depth in range(self.stem):
            x = ConvBlock(scale_channels(16 << depth, self.width), 4, 2)(x, train=train)
        x = nn.relu(Conv(scale_channels(256, self.width), 9, padding=0, bias=0.0)(x))
        x = Conv(8 * scale_channels(32, self.width), 9, stride=2, padding=0, bias=0.0)(x)
        primary_capsules = _squash_capsules(x.reshape(x.shape[0], -1, 8).astype(jnp.float32))
        transforms = self.param("transforms", nn.initializers.normal(0.01), (primary_capsules.shape[1], 8, 2, 16))
        class_capsules = route_by_agreement(jnp.einsum("bia,iacd->bicd", primary_capsules, transforms))

        # Each class capsule is decoded with the other masked out. The loss selects the ground-truth class.
        x = (class_capsules[:, None] * jnp.eye(2)[:, :, None]).reshape(x.shape[0], 2, -1)
        for features in (512, 1024):
            x = nn.relu(nn.Dense(scale_channels(features, self.width))(x))
        x = nn.sigmoid(nn.Dense(image[0].size, bias_init=nn.initializers.constant(-2))(x))
        lengths, reconstructions = _compute_lengths(class_capsules), x.reshape(x.shape[0], 2, *image.shape[1:])
        self.sow("heads", "capsules", {"lengths": lengths, "reconstructions": reconstructions})
        return jnp.log(lengths[:, 1:] / lengths[:, :1])
