"""The convolution, normalisation, pooling and upsampling layers that all networks share.

Activations are NHWC and kernels HWIO. A layer computes in its input's dtype and keeps float32 parameters, which its CPU
and native implementations share. Flax derives parameter paths from the class names here, so they cannot change.
"""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from covid_jax import backend
from covid_jax.models.cpu import convolutions, winograd
from covid_jax.models.cpu.convolutions import DIMENSION_NUMBERS, SIMD_LANES, conv_native, is_im2col_faster

HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
LESION_PRIOR_LOGIT = -3.0  # initial output bias: predictions start near the fraction of lesion pixels, not at 0.5


class SegmentationNetwork(nn.Module):
    """Base class of the packaged segmenters, which map (N, H, W, C) inputs to (N, H, W, `outputs`) logits."""

    size_divisor: ClassVar[int] = 32  # H and W must be divisible by it

    width: float = 1.0  # multiplier of the published channel counts
    outputs: int = 1


def scale_channels(channels: int, width: float) -> int:
    """Applies the width multiplier `width` to a channel count."""
    return max(round(channels * width), 2)


def convolve(x: Array, kernel: Array, *, stride: int = 1, padding: int = 0, dilation: int = 1) -> Array:
    """Convolves `x` with a square `kernel`. On a CPU, dispatches to the fastest implementation for the shapes."""
    (size, _, in_channels, out_channels), pixel_count = kernel.shape, x.size // x.shape[-1]
    if backend.is_cpu_backend():
        if size == 1:
            return convolutions.conv_pointwise(x[:, ::stride, ::stride], kernel[0, 0])
        if (size, stride, padding) == (4, 2, 1):
            return convolutions.conv_stride2(x, kernel)
        if dilation > 1 and stride == 1 and padding == dilation:
            return _apply_space_to_batch(lambda subgrids: convolve(subgrids, kernel, padding=1), x, dilation)
        # XLA is 30 to 100 times slower where the kernel is large, or larger than the input.
        is_large = size >= min(x.shape[1:3]) or (size > 7 and in_channels >= SIMD_LANES)
        if (is_large or is_im2col_faster(pixel_count, in_channels, out_channels, stride)) and dilation == 1:
            return convolutions.conv_im2col(x, kernel, stride, padding)
        if size in (3, 4) and stride == dilation == 1 and winograd.is_faster(pixel_count, in_channels, out_channels):
            return winograd.convolve(x, kernel, padding)
        if out_channels == 1 and stride == dilation == 1:
            return convolutions.conv_single_output(x, kernel, padding)
        if len(x) % SIMD_LANES and dilation == 1:
            return convolutions.conv_small_batch(x, kernel, stride, padding)
    return conv_native(x, kernel, stride, padding, dilation)


def convolve_transposed(x: Array, kernel: Array) -> Array:
    """Doubles H and W by a transposed convolution. `kernel` is (size, size, out, in), with a size of 2 or 4."""
    if len(kernel) == 2:
        batch_size, height, width, _ = x.shape
        return jnp.einsum("nhwi,abci->nhawbc", x, kernel).reshape(batch_size, 2 * height, 2 * width, -1)
    if backend.is_cpu_backend():
        return convolutions.conv_transpose_stride2(x, kernel)
    return lax.conv_transpose(x, kernel, (2, 2), "SAME", dimension_numbers=DIMENSION_NUMBERS, transpose_kernel=True)


def _apply_space_to_batch(layer: Callable[[Array], Array], x: Array, rate: int) -> Array:
    """Applies `layer` to each of the `rate` x `rate` interleaved subgrids of `x`, which dilates a convolution."""
    batch_size, height, width, channels = x.shape
    padded = jnp.pad(x, ((0, 0), (0, -height % rate), (0, -width % rate), (0, 0)))
    rows, columns = padded.shape[1] // rate, padded.shape[2] // rate
    subgrids = padded.reshape(batch_size, rows, rate, columns, rate, channels).transpose(0, 2, 4, 1, 3, 5)
    y = layer(subgrids.reshape(-1, rows, columns, channels)).reshape(batch_size, rate, rate, rows, columns, -1)
    return y.transpose(0, 3, 1, 4, 2, 5).reshape(batch_size, rows * rate, columns * rate, -1)[:, :height, :width]


class Conv(nn.Module):
    """A `size` x `size` convolution to `features` channels."""

    features: int
    size: int = 3
    stride: int = 1
    dilation: int = 1
    padding: int | None = None  # None preserves H and W, or halves them at stride 2
    bias: float | None = None  # the initial value, or None for no bias
    kernel_init: jax.nn.initializers.Initializer = HE_NORMAL

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (self.size, self.size, x.shape[-1], self.features))
        padding = (self.size - 1) // 2 * self.dilation if self.padding is None else self.padding
        y = convolve(x, kernel.astype(x.dtype), stride=self.stride, padding=padding, dilation=self.dilation)
        return _add_bias(self, y)


class ConvUp(nn.Module):
    """A transposed convolution with stride 2. Its fields are those of `Conv`, and it too defaults to He normal."""

    features: int
    size: int = 4
    bias: float | None = None
    kernel_init: jax.nn.initializers.Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        fan_in = self.size**2 * x.shape[-1] / 4  # each output pixel depends on a quarter of the taps
        he_normal = nn.initializers.normal((2 / fan_in) ** 0.5)
        kernel = self.param("kernel", self.kernel_init or he_normal, (self.size, self.size, self.features, x.shape[-1]))
        return _add_bias(self, convolve_transposed(x, kernel.astype(x.dtype)))


def _add_bias(layer: Conv | ConvUp, y: Array) -> Array:
    if layer.bias is None:
        return y
    return y + layer.param("bias", nn.initializers.constant(layer.bias), (layer.features,)).astype(y.dtype)


class Norm(nn.Module):
    """Batch normalisation in float32, or with `per_slice` instance normalisation, as in pix2pix."""

    per_slice: bool = False
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        x_float32 = x.astype(jnp.float32)
        if self.per_slice:
            mean, variance = _compute_moments(x_float32, (1, 2))
        else:
            running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
            running_var = self.variable("batch_stats", "variance", jnp.ones, shape)
            mean, variance = _compute_moments(x_float32) if train else (running_mean.value, running_var.value)
            if train and not self.is_initializing():  # with Flax's momentum of 0.99, short runs' statistics would lag
                running_mean.value = 0.9 * running_mean.value + 0.1 * mean.reshape(shape)
                running_var.value = 0.9 * running_var.value + 0.1 * variance.reshape(shape)
        gain = scale * lax.rsqrt(variance + 1e-5)
        return (x_float32 * gain + (bias - mean * gain)).astype(x.dtype)


def _compute_moments(x: Array, axes: tuple[int, ...] = (0, 1, 2)) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)


class ConvBlock(nn.Module):
    """`Conv` without a bias, batch normalisation and, unless `linear`, ReLU."""

    features: int
    size: int = 3
    stride: int = 1
    dilation: int = 1
    linear: bool = False

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        x = Norm()(Conv(self.features, self.size, self.stride, self.dilation)(x), train=train)
        return x if self.linear else nn.relu(x)


class Residual(nn.Module):
    """ResNet's basic block, or with `bottleneck` its 1x1, 3x3, 1x1 block, which outputs 4 * `features` channels."""

    features: int
    stride: int = 1
    dilation: int = 1
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        y = ConvBlock(self.features, 1)(x, train=train) if self.bottleneck else x
        y = ConvBlock(self.features, 3, self.stride, self.dilation)(y, train=train)
        y = Conv(4 * self.features, 1)(y) if self.bottleneck else Conv(self.features, dilation=self.dilation)(y)
        y = Norm(initial_scale=0.2)(y, train=train)  # starting near the identity lets deep stacks train immediately
        if x.shape != y.shape:
            x = ConvBlock(y.shape[-1], 1, self.stride, linear=True)(x, train=train)
        return prevent_fusion(nn.relu(x + y))


def prevent_fusion(x: Array) -> Array:
    """Materialises `x` on a CPU, where XLA would otherwise recompute a chain of sums in each of its consumers."""
    return lax.optimization_barrier(x) if backend.is_cpu_backend() else x


def logit_head(x: Array, outputs: int, size: int = 1) -> Array:
    """Applies a segmenter's output convolution to `x`, for `outputs` logits per pixel. Call it in a compact method."""
    return Conv(outputs, size, bias=LESION_PRIOR_LOGIT, kernel_init=nn.initializers.normal(0.01))(x)


def normalize_imagenet(x: Array) -> Array:
    """Expands channel 0 of `x` to RGB, normalised with ImageNet's statistics. Further channels follow unchanged."""
    mean, stddev = jnp.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], x.dtype)
    return jnp.concatenate([(x[..., :1] - mean) / stddev, x[..., 1:]], axis=-1)


def max_pool_with_indices(x: Array) -> tuple[Array, Array]:
    """Returns each 2x2 window's maximum and its row-major int8 index, 0 to 3. A tie gives the lowest index."""
    batch_size, height, width, channels = x.shape
    windows = x.reshape(batch_size, height // 2, 2, width // 2, 2, channels)
    maxima, indices = windows[:, :, 0, :, 0], jnp.int8(0)
    for index in (1, 2, 3):
        value = windows[:, :, index // 2, :, index % 2]
        maxima, indices = jnp.where(value > maxima, value, maxima), jnp.where(value > maxima, jnp.int8(index), indices)
    return maxima, indices


def max_unpool(x: Array, indices: Array) -> Array:
    """Scatters each value of `x` into a 2x2 window of zeros, at the `indices` from `max_pool_with_indices`."""
    batch_size, height, width, channels = x.shape
    window_indices = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    windows = jnp.where(indices[:, :, None, :, None] == window_indices, x[:, :, None, :, None], 0)
    return windows.reshape(batch_size, 2 * height, 2 * width, channels)


@jax.custom_vjp
def max_pool(x: Array) -> Array:
    """2x2 max pooling. Its gradient is `max_unpool`, five times faster on a CPU than that of `reduce_window`."""
    return max_pool_with_indices(x)[0]


max_pool.defvjp(max_pool_with_indices, lambda indices, cotangent: (max_unpool(cotangent, indices),))


def max_pool_3x3(x: Array) -> Array:
    """ResNet's 3x3 max pooling at stride 2, one axis at a time, so that its gradient also avoids `reduce_window`."""
    for axis in (1, 2):
        padded = jnp.pad(x, [(int(index == axis),) * 2 for index in range(4)], constant_values=-jnp.inf)
        pairs = padded.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        leading_axes = (slice(None),) * axis
        x = pairs[*leading_axes, :-1, 0]
        for value in (pairs[*leading_axes, :-1, 1], pairs[*leading_axes, 1:, 0]):
            x = jnp.where(value > x, value, x)
    return x


def adaptive_average_pool(x: Array, bins: int) -> Array:
    """Averages `x` over a `bins` x `bins` grid. The bins overlap where `bins` does not divide H or W."""

    def make_pooling_matrix(size: int) -> Array:
        bin_indices, positions = np.arange(bins)[:, None], np.arange(size)
        in_bin = (positions >= bin_indices * size // bins) & (positions < -(-(bin_indices + 1) * size // bins))
        return jnp.asarray(in_bin / in_bin.sum(1, keepdims=True), x.dtype)

    return jnp.einsum("nhwc,ah,bw->nabc", x, make_pooling_matrix(x.shape[1]), make_pooling_matrix(x.shape[2]))


def upsample_nearest(x: Array, factor: int) -> Array:
    """Repeats each pixel of `x` `factor` times along H and W."""
    batch_size, height, width, channels = x.shape
    repeated = jnp.broadcast_to(x[:, :, None, :, None], (batch_size, height, factor, width, factor, channels))
    return repeated.reshape(batch_size, height * factor, width * factor, channels)


def upsample_bilinear(x: Array, reference: Array) -> Array:
    """Resizes `x` to the H and W of `reference`."""
    return jax.image.resize(x, (*reference.shape[:3], x.shape[-1]), "bilinear", precision=lax.Precision.DEFAULT)
