"""PyTorch implementations of covid_jax's segmenters. The benchmark checks that their parameter counts are equal.

Each `forward` returns a list of logits: the output, then any deep supervision heads.
"""

from itertools import pairwise

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional


def make_conv_block(
    in_channels: int, out_channels: int, size: int = 3, stride: int = 1, *, activation: nn.Module | None = None
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), activation or nn.ReLU(inplace=True))


def make_conv_stack(*channels: int) -> nn.Sequential:
    return nn.Sequential(*(make_conv_block(*pair) for pair in pairwise(channels)))


def upsample_bilinear(x: Tensor, reference: Tensor) -> Tensor:
    return functional.interpolate(x, reference.shape[2:], mode="bilinear")


def build_patchgan() -> nn.Module:
    layers = [
        make_conv_block(a, b, 4, 1 if b == 512 else 2, activation=nn.LeakyReLU(0.2, True))
        for a, b in pairwise((2, 64, 128, 256, 512))
    ]
    return nn.Sequential(*layers, nn.Conv2d(512, 1, 4, padding=1))


class CganUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels = [64, 128, 256, 512, 512, 512, 512]
        first = nn.Sequential(nn.Conv2d(1, 64, 4, 2, 1), nn.LeakyReLU(0.2, True))
        self.encoder = nn.ModuleList(
            [first, *(make_conv_block(a, b, 4, 2, activation=nn.LeakyReLU(0.2, True)) for a, b in pairwise(channels))]
        )
        self.bottleneck = nn.Conv2d(512, 512, 4, 2, 1)
        self.decoder = nn.ModuleList(
            nn.Sequential(
                nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False), nn.BatchNorm2d(b), nn.Dropout(0.5 * (depth < 3))
            )
            for depth, (a, b) in enumerate(zip([512, 1024, 1024, 1024, 1024, 512, 256], channels[::-1], strict=True))
        )
        self.head = nn.ConvTranspose2d(128, 1, 4, 2, 1)

    def forward(self, x: Tensor) -> list[Tensor]:
        skips = [x := layer(x) for layer in self.encoder]
        x = self.bottleneck(x).relu()
        for layer, skip in zip(self.decoder, skips[::-1], strict=True):
            x = torch.cat([layer(x), skip], 1).relu_()
        return [self.head(x)]


class UNet(nn.Module):
    """With `nested`, UNet++."""

    def __init__(self, nested: bool) -> None:
        super().__init__()
        channels = [(32 if nested else 64) << depth for depth in range(5)]
        self.encoder = nn.ModuleList(make_conv_stack(a, b, b) for a, b in pairwise([1, *channels]))
        self.nodes = [
            (depth, column) for column in range(1, 5) for depth in range(5 - column) if nested or depth + column == 4
        ]
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(channels[depth + 1], channels[depth], 2, 2) for depth, _ in self.nodes
        )
        self.merges = nn.ModuleList(
            make_conv_stack((column + 1 if nested else 2) * channels[d], channels[d], channels[d])
            for d, column in self.nodes
        )
        self.heads = nn.ModuleList(nn.Conv2d(channels[0], 1, 1) for _ in range(4 if nested else 1))

    def forward(self, x: Tensor) -> list[Tensor]:
        levels = [[x := layer(functional.max_pool2d(x, 2) if depth else x)] for depth, layer in enumerate(self.encoder)]
        for (depth, _), upsample, merge in zip(self.nodes, self.upsamplers, self.merges, strict=True):
            levels[depth].append(merge(torch.cat([*levels[depth], upsample(levels[depth + 1][-1])], 1)))
        return [head(node) for head, node in zip(self.heads, levels[0][:0:-1], strict=True)]


class SegNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = [(1, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512), (512, 512, 512, 512)]
        self.encoder = nn.ModuleList(make_conv_stack(*stage) for stage in stages)
        self.decoder = nn.ModuleList(
            [*(make_conv_stack(*stage[::-1]) for stage in stages[:0:-1]), make_conv_stack(64, 64)]
        )
        self.head = nn.Conv2d(64, 1, 3, padding=1)

    def forward(self, x: Tensor) -> list[Tensor]:
        pooling_indices = []
        for stage in self.encoder:
            x, indices = functional.max_pool2d(stage(x), 2, return_indices=True)
            pooling_indices.append(indices)
        for stage in self.decoder:
            x = stage(functional.max_unpool2d(x, pooling_indices.pop(), 2))
        return [self.head(x)]


class PSPNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        resnet = torchvision.models.resnet50(replace_stride_with_dilation=[False, True, True])
        resnet.layer1[0].conv1 = nn.Conv2d(128, 64, 1, bias=False)
        resnet.layer1[0].downsample[0] = nn.Conv2d(128, 256, 1, bias=False)
        self.stages_1_to_3 = nn.Sequential(
            make_conv_block(1, 64, 3, 2),
            make_conv_stack(64, 64, 128),
            resnet.maxpool,
            resnet.layer1,
            resnet.layer2,
            resnet.layer3,
        )
        self.stage_4 = resnet.layer4
        reducers = [
            nn.Sequential(nn.Conv2d(2048, 512, 1), nn.ReLU()),
            *(make_conv_block(2048, 512, 1) for _ in range(3)),
        ]
        self.pyramid = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(n), layer) for n, layer in zip((1, 2, 3, 6), reducers, strict=True)
        )
        self.head, self.auxiliary = (
            nn.Sequential(make_conv_block(a, b), nn.Dropout2d(0.1), nn.Conv2d(b, 1, 1))
            for a, b in ((4096, 512), (1024, 256))
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        x = self.stage_4(features := self.stages_1_to_3(image))
        outputs = [self.head(torch.cat([x, *(upsample_bilinear(level(x), x) for level in self.pyramid)], 1))]
        return [
            upsample_bilinear(output, image)
            for output in outputs + ([self.auxiliary(features)] if self.training else [])
        ]


class ExchangeUnit(nn.Module):
    def __init__(self, channels: list[int]) -> None:
        super().__init__()

        def make_resampler(source: int, target: int) -> nn.Module:
            a, b = channels[source], channels[target]
            if source > target:
                return nn.Sequential(
                    make_conv_block(a, b, 1, activation=nn.Identity()), nn.Upsample(scale_factor=2 ** (source - target))
                )
            steps = [make_conv_block(a, a, 3, 2) for _ in range(target - source - 1)]
            return (
                nn.Sequential(*steps, make_conv_block(a, b, 3, 2, activation=nn.Identity()))
                if source < target
                else nn.Identity()
            )

        self.branches = nn.ModuleList(
            nn.Sequential(*(torchvision.models.resnet.BasicBlock(n, n) for _ in range(4))) for n in channels
        )
        self.resamplers = nn.ModuleList(
            nn.ModuleList(make_resampler(a, b) for a in range(len(channels))) for b in range(len(channels))
        )

    def forward(self, xs: list[Tensor]) -> list[Tensor]:
        xs = [branch(x) for branch, x in zip(self.branches, xs, strict=True)]
        return [sum(resample(x) for resample, x in zip(row, xs, strict=True)).relu() for row in self.resamplers]


class HRNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels = [32, 64, 128, 256]
        self.stem = nn.Sequential(make_conv_block(1, 64, 3, 2), make_conv_block(64, 64, 3, 2))
        bottleneck = torchvision.models.resnet.Bottleneck
        self.stem.extend(
            [
                bottleneck(64, 64, 1, make_conv_block(64, 256, 1, activation=nn.Identity())),
                *(bottleneck(256, 64) for _ in range(3)),
            ]
        )
        self.first_branch = make_conv_block(256, 32)
        self.transitions = nn.ModuleList(make_conv_block(a, b, 3, 2) for a, b in ((256, 64), (64, 128), (128, 256)))
        self.stages = nn.ModuleList(
            nn.Sequential(*(ExchangeUnit(channels[:n]) for _ in range(units))) for n, units in ((2, 1), (3, 4), (4, 3))
        )
        self.head = nn.Sequential(make_conv_block(480, 480, 1), nn.Conv2d(480, 1, 1))

    def forward(self, image: Tensor) -> list[Tensor]:
        xs = [self.first_branch(x := self.stem(image))]
        for transition, stage in zip(self.transitions, self.stages, strict=True):
            xs = stage([*xs, transition(x)])
            x = xs[-1]
        return [
            upsample_bilinear(self.head(torch.cat([xs[0], *(upsample_bilinear(x, xs[0]) for x in xs[1:])], 1)), image)
        ]


class VggUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["A"])
        self.encoder = nn.ModuleList(features[a:b] for a, b in pairwise((0, 2, 5, 10, 15, 20)))
        channels = ((512, 512, 256), (768, 512, 256), (768, 512, 128), (384, 256, 64), (192, 128, 32))
        self.decoder = nn.ModuleList(
            nn.Sequential(make_conv_block(a, b), nn.ConvTranspose2d(b, c, 4, 2, 1), nn.ReLU(True))
            for a, b, c in channels
        )
        self.head = nn.Sequential(make_conv_block(96, 32), nn.Conv2d(32, 1, 1))

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.expand(-1, 3, -1, -1)
        skips = [x := stage(x) for stage in self.encoder]
        x = functional.max_pool2d(x, 2)
        for stage in self.decoder:
            x = torch.cat([stage(x), skips.pop()], 1)
        return [self.head(x)]


class ResNetUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = timm.create_model("resnet18", features_only=True)
        *skip_channels, deepest_channels = self.encoder.feature_info.channels()
        channels = (128, 64, 32, 16)
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(a, b, 2, 2, bias=False) for a, b in pairwise((deepest_channels, *channels))
        )
        self.decoder = nn.ModuleList(
            make_conv_block(count + skip, count) for count, skip in zip(channels, skip_channels[::-1], strict=True)
        )
        self.head = nn.ConvTranspose2d(16, 1, 4, 2, 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        *skips, x = self.encoder(image.expand(-1, 3, -1, -1))
        for upsampler, stage in zip(self.upsamplers, self.decoder, strict=True):
            x = stage(torch.cat([upsampler(x), skips.pop()], 1))
        return [self.head(x)]


NETWORKS_BY_CONFIG = {
    "cgan": CganUNet,
    "unet": lambda: UNet(nested=False),
    "unetpp": lambda: UNet(nested=True),
    "segnet": SegNet,
    "pspnet": PSPNet,
    "hrnet": HRNet,
    "vgg_unet": VggUNet,
    "resnet_unet": ResNetUNet,
}
