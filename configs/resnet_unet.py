"""A U-Net whose encoder is ResNet-18, 34 or 50, from ImageNet weights."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.segmenter("resnet_unet", "resnet_unet", encoder="resnet18")
    config.pretrained = "timm/" + config.model.get_ref("encoder") + ".a1_in1k"  # follows an override of model.encoder
    config.preprocess.update(clahe=False, min_max=False, context_mm=2.0, level_air=True)
    config.speck_ml = 0.2
    config.augment.update(rotation=20.0, zoom=(0.75, 1.25), stretch=0.15, crop=96, lesion_focus=0.6)
    config.augment.update(scanner=0.5, air=(0.02, 0.18), tissue=(0.7, 1.0), gamma=0.1)
    config.loss.even_dice = True
    config.optimizer.update(rate=2e-3, weight_decay=0.05)
    config.train.update(steps=9_000, device_batch=8, positive_share=0.75, validations=4)
    config.phantom.update(pretrained=None, preprocess={"size": 128})
    return config
