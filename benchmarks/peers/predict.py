"""Segments DICOM series with SimpleITK and a ResNet-18 U-Net with random weights. For timing only.

usage: predict.py DICOM_DIRECTORY [DICOM_DIRECTORY ...] OUT.nii.gz
"""

import sys

import cv2
import numpy as np
import segmentation_models_pytorch
import SimpleITK
import torch

network = segmentation_models_pytorch.Unet("resnet18", encoder_weights=None, in_channels=1)
network.eval().to(memory_format=torch.channels_last)
torch.nn.init.constant_(network.segmentation_head[0].bias, -100)  # a random mask would compress unfairly slowly
for directory in sys.argv[1:-1]:
    series = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(directory))
    hu = SimpleITK.GetArrayViewFromImage(series)
    mask = np.empty(hu.shape, np.uint8)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        for start in range(0, len(hu), 4):
            windowed = hu[start : start + 4].clip(-1250, 250).astype(np.float32) / 1500
            batch = np.stack([cv2.resize(image, (256, 256), interpolation=cv2.INTER_AREA) for image in windowed])
            logits = network(torch.from_numpy(batch)[:, None])[:, 0].float().numpy()
            mask[start : start + 4] = [cv2.resize(values, hu.shape[:0:-1]) > 0 for values in logits]
    result = SimpleITK.GetImageFromArray(mask)
    result.CopyInformation(series)
    SimpleITK.WriteImage(result, sys.argv[-1])
