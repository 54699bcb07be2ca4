"""Writes timm's VGG-11 with random weights, a random image, and timm's features for that image.

usage: vgg_features.py OUTPUT_DIRECTORY
"""

import sys

import safetensors.torch
import timm
import torch

network, image = timm.create_model("vgg11").eval(), torch.randn(1, 3, 64, 64)
weights = {name: tensor for name, tensor in network.state_dict().items() if name.startswith("features")}
for name in (name for name in weights if name.endswith("bias")):
    weights[name].normal_(std=0.1)  # zero-initialised biases would hide a wrong mapping
with torch.no_grad():
    features = network.features[:-1](image)  # before the last pooling
safetensors.torch.save_file(weights | {"image": image, "expected": features}, f"{sys.argv[1]}/vgg.safetensors")
