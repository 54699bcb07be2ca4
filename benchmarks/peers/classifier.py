"""Fine-tunes an ImageNet ResNet-18 on a run's training split for MINUTES. Prints its AUC on the test split.

usage: classifier.py IMAGE_DIRECTORY RUN_DIRECTORY MINUTES

The timer starts after the libraries, the weights and the data are loaded.
"""

import json
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

IMAGE_SIZE, BATCH_SIZE = 224, 16
image_directory, training_seconds = Path(sys.argv[1]), 60 * float(sys.argv[3])
entries = json.loads((Path(sys.argv[2]) / "split.json").read_text())
rng = np.random.default_rng(0)
torch.manual_seed(0)
network = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=1)
network.to(memory_format=torch.channels_last)


def read_split(split: str) -> tuple[np.ndarray, np.ndarray]:
    selected = [entry for entry in entries if entry["splits"] == [split]]
    raw_images = (cv2.imread(str(image_directory / entry["image"]), cv2.IMREAD_GRAYSCALE) for entry in selected)
    images = np.float32([cv2.resize(image, (IMAGE_SIZE, IMAGE_SIZE)) for image in raw_images]) / 255
    return images, np.float32([entry["label"] == "covid" for entry in selected])


def augment_image(image: np.ndarray) -> np.ndarray:
    affine = cv2.getRotationMatrix2D((IMAGE_SIZE / 2, IMAGE_SIZE / 2), rng.uniform(-15, 15), rng.uniform(0.85, 1.25))
    augmented = cv2.warpAffine(image, affine, (IMAGE_SIZE, IMAGE_SIZE)) ** rng.uniform(0.7, 1.5)
    return augmented[:, ::-1] if rng.random() < 0.5 else augmented


def compute_logits(images: np.ndarray) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        return network(4 * torch.from_numpy(images)[:, None] - 2)[:, 0].float()


images, labels = read_split("train")
optimizer, start_time = torch.optim.AdamW(network.parameters(), fused=True), time.monotonic()
while (progress := (time.monotonic() - start_time) / training_seconds) < 1:
    optimizer.param_groups[0]["lr"] = 1e-3 * min(0.01 + 20 * progress, 1) * (1 - progress)
    indices = rng.choice(len(images), BATCH_SIZE)
    optimizer.zero_grad()
    logits = compute_logits(np.stack([augment_image(images[index]) for index in indices]))
    cross_entropy(logits, torch.from_numpy(labels[indices])).backward()
    optimizer.step()

network.eval().requires_grad_(False)
images, labels = read_split("test")
logits = np.concatenate([compute_logits(batch).numpy() for batch in np.array_split(images, 16)])
print((np.sign(logits[labels == 1, None] - logits[labels == 0]).mean() + 1) / 2)
