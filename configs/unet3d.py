"""A residual 3D U-Net on patches, whose spacing and patch size are derived from the data set, as nnU-Net's are."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.segmenter("unet3d", "unet3d", planar_stages=placeholder(int))
    config.preprocess.update(clahe=False, min_max=False, context_mm=0.0)  # one crop for a volume, and no smoothing
    config.patch = {
        "spacing_mm": placeholder(float),
        "depth": placeholder(int),
        "size": placeholder(int),
        "voxels": 2**17,  # the budget from which `depth` and `size` are derived
        "overlap": 0.25,  # of adjacent sliding windows
    }
    config.speck_ml = 0.2
    config.augment.update(rotation=20.0, zoom=(0.75, 1.25), stretch=0.15, lesion_focus=0.6)
    config.augment.update(scanner=0.5, air=(0.02, 0.18), tissue=(0.7, 1.0), gamma=0.1)
    config.loss.even_dice = True
    config.optimizer.update(name="muon", rate=6e-3, weight_decay=0.05)
    config.train.update(steps=9_000, device_batch=4, positive_share=0.75, validations=4)
    config.phantom.preprocess = {"size": 128}
    return config
