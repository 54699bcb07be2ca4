"""Writes a random grayscale image and its five feature maps from each of timm's ImageNet ResNets.

usage: resnet_features.py OUTPUT_DIRECTORY ARCHITECTURE=CHECKPOINT...
"""

import sys

import safetensors.torch
import timm
import torch

image = torch.rand(1, 1, 64, 64)
for name, path in (argument.split("=", 1) for argument in sys.argv[2:]):
    network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": path}, features_only=True).eval()
    mean, stddev = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        feature_maps = {str(index): maps.contiguous() for index, maps in enumerate(network((image - mean) / stddev))}
    safetensors.torch.save_file(feature_maps | {"image": image}, f"{sys.argv[1]}/{name}.safetensors")
