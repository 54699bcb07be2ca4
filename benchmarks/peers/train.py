"""Trains an ImageNet ResNet-18 U-Net on a manifest of images for MINUTES. Prints its test Dice per patient.

usage: train.py MANIFEST MINUTES

The timer starts after the libraries, weights and data are loaded. The threshold is tuned on validation patients.
"""

import csv
import sys
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import segmentation_models_pytorch
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

IMAGE_SIZE, BATCH_SIZE = 256, 8
THRESHOLDS = np.linspace(0.05, 0.95, 19)
manifest, training_seconds = Path(sys.argv[1]), 60 * float(sys.argv[2])
rows = list(csv.DictReader(manifest.read_text().splitlines()))
rng = np.random.default_rng(0)
torch.manual_seed(0)
network = segmentation_models_pytorch.Unet("tu-resnet18", encoder_weights=True, in_channels=1)
network.to(memory_format=torch.channels_last)


def read_example(row: dict[str, str]) -> np.ndarray:
    """Returns the image and its mask as two channels, in [0, 1]."""
    channels = [cv2.imread(str(manifest.parent / row[column]), cv2.IMREAD_GRAYSCALE) for column in ("image", "mask")]
    return np.dstack(channels).astype(np.float32) / 255


def resize_example(example: np.ndarray) -> np.ndarray:
    return cv2.resize(example, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)


def augment_example(example: np.ndarray) -> np.ndarray:
    affine = cv2.getRotationMatrix2D((IMAGE_SIZE / 2, IMAGE_SIZE / 2), rng.uniform(-15, 15), rng.uniform(0.8, 1.5))
    augmented = cv2.warpAffine(example, affine, (IMAGE_SIZE, IMAGE_SIZE))
    augmented[..., 0] = rng.uniform(0.85, 1.15) * augmented[..., 0] ** rng.uniform(0.7, 1.5)
    return augmented[:, ::-1] if rng.random() < 0.5 else augmented


def compute_logits(batch: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        return network(4 * batch[..., :1].permute(0, 3, 1, 2) - 2)[:, 0].float()


examples = [resize_example(read_example(row)) for row in rows if row["split"] == "train"]
sampling_weights = np.array([1 + 2 * example[..., 1].any() for example in examples])
optimizer, start_time = torch.optim.AdamW(network.parameters(), fused=True), time.monotonic()
while (progress := (time.monotonic() - start_time) / training_seconds) < 1:
    optimizer.param_groups[0]["lr"] = 1e-3 * min(0.01 + 20 * progress, 1) * (1 - progress) ** 0.9
    indices = rng.choice(len(examples), BATCH_SIZE, p=sampling_weights / sampling_weights.sum())
    batch = torch.from_numpy(np.stack([augment_example(examples[index]) for index in indices]))
    logits, masks = compute_logits(batch), batch[..., 1]
    soft_dice = (2 * (logits.sigmoid() * masks).sum() + 1e-5) / (logits.sigmoid().sum() + masks.sum() + 1e-5)
    optimizer.zero_grad()
    (cross_entropy(logits, masks) - soft_dice).backward()
    optimizer.step()

network.eval().requires_grad_(False)


def compute_dice_by_threshold(split: str) -> np.ndarray:
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(THRESHOLDS), 2)))
    for row in (row for row in rows if row["split"] == split):
        example = read_example(row)
        probability = compute_logits(torch.from_numpy(resize_example(example))[None])[0].sigmoid().numpy()
        predictions = cv2.resize(probability, example.shape[1::-1]) > THRESHOLDS[:, None, None]
        mask = example[..., 1] > 0.5
        intersections, areas = (predictions & mask).sum((1, 2)), predictions.sum((1, 2)) + mask.sum()
        sums[row["patient"]] += np.column_stack([2 * intersections, areas])
    return np.mean([total[:, 0] / total[:, 1] for total in sums.values()], axis=0)


print(compute_dice_by_threshold("test")[compute_dice_by_threshold("val").argmax()])
