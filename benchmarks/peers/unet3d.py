"""Times `unet3d` in PyTorch: a training step on patches, and sliding-window inference on a volume.

Prints JSON with CPU seconds, or wall-clock seconds on a GPU.

usage: unet3d.py BATCH_SIZE PATCH_DEPTH PATCH_SIZE VOLUME_DEPTH VOLUME_SIZE float32|bfloat16
"""

import itertools
import json
import math
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

STAGES = ((16, 0), (32, 1), (64, 2), (96, 1))
OVERLAP, DIVISORS = 0.25, (8, 16, 16)


def make_conv_block(
    in_channels: int, out_channels: int, size: int = 3, stride: tuple[int, ...] = (1, 1, 1)
) -> nn.Module:
    convolution = nn.Conv3d(in_channels, out_channels, (3, size, size), stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(out_channels))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = make_conv_block(channels, channels), make_conv_block(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(x).relu_()


class UNet3D(nn.Module):
    """With one planar stage. `forward` returns the logits, then in training those of the deep supervision heads."""

    def __init__(self) -> None:
        super().__init__()
        channels = [count for count, _ in STAGES]
        self.encoder = nn.ModuleList(
            nn.Sequential(
                make_conv_block(previous, count, 4, (2 if stage else 1, 2, 2)),
                nn.ReLU(inplace=True),
                *(Residual(count) for _ in range(block_count)),
            )
            for stage, (previous, (count, block_count)) in enumerate(zip([1, *channels], STAGES, strict=False))
        )
        self.upsamplers = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose3d(coarse, fine, 2, 2, bias=False), nn.BatchNorm3d(fine))
            for fine, coarse in itertools.pairwise(channels)
        )
        self.decoder = nn.ModuleList(make_conv_block(count, count) for count in channels[:-1])
        self.heads = nn.ModuleList(nn.Conv3d(count, 1, 1) for count in channels[1:-1])
        self.head = nn.ConvTranspose3d(channels[0], 1, (1, 4, 4), (1, 2, 2), (0, 1, 1))

    def forward(self, image: Tensor) -> list[Tensor]:
        x, outputs = 4 * image - 2, []
        skips = [x := stage(x) for stage in self.encoder]
        for stage in (2, 1, 0):
            x = self.decoder[stage](self.upsamplers[stage](x).add_(skips[stage]).relu_()).relu_()
            if stage and self.training:
                outputs.append(functional.interpolate(self.heads[stage - 1](x), image.shape[2:]))
        return [self.head(x), *outputs]


batch_size, patch_depth, patch_size, volume_depth, volume_size = map(int, sys.argv[1:6])
device, patch_shape = "cuda" if torch.cuda.is_available() else "cpu", (patch_depth, patch_size, patch_size)
autocast = torch.autocast(device, torch.bfloat16, enabled=sys.argv[6] == "bfloat16")
torch.backends.cudnn.benchmark = True
network = UNet3D().to(device, memory_format=torch.channels_last_3d)
optimizer = torch.optim.AdamW(network.parameters(), fused=True)
images = torch.rand(batch_size, 1, *patch_shape, device=device)
masks, volume = (images > 0.9).float(), torch.rand(1, 1, volume_depth, volume_size, volume_size, device=device)


def run_train_step() -> None:
    with autocast:
        outputs = [output.float() for output in network.train()(images)]
    loss = sum(functional.binary_cross_entropy_with_logits(output, masks) for output in outputs)
    for probabilities in map(torch.sigmoid, outputs):
        loss = loss + 1 - (2 * (probabilities * masks).sum() + 1) / (probabilities.sum() + masks.sum() + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def list_windows(length: int, window: int, divisor: int) -> list[slice]:
    last_start, step = (length - window) // divisor, int(window * (1 - OVERLAP) / divisor)
    starts = torch.linspace(0, last_start, math.ceil(last_start / step) + 1).round().int() * divisor
    return [slice(start, start + window) for start in starts.tolist()]


@torch.inference_mode()
def run_inference() -> None:
    z, y, x = (torch.exp(-32 * torch.linspace(-0.5, 0.5, length, device=device) ** 2) for length in patch_shape)
    gaussian, (total, weight) = z[:, None, None] * y[:, None] * x, torch.zeros((2, *volume.shape), device=device)
    network.eval()
    for window in itertools.product(*map(list_windows, volume.shape[2:], patch_shape, DIVISORS)):
        with autocast:
            logits = network(volume[..., *window])[0]
        total[..., *window] += gaussian * logits.sigmoid()
        weight[..., *window] += gaussian
    (255 * total / weight).byte().cpu()


def measure_seconds(function: Callable[[], None]) -> float:
    def run_synchronized() -> None:
        function()
        getattr(torch, device).synchronize()

    clock = time.process_time if device == "cpu" else time.perf_counter
    return statistics.median(timeit.repeat(run_synchronized, timer=clock, repeat=4, number=1)[1:])


times = {"step": measure_seconds(run_train_step), "inference": measure_seconds(run_inference)}
print(json.dumps(times | {"parameters": sum(parameter.numel() for parameter in network.parameters())}))
