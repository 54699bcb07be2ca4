"""This project's segmenter, tuned for Dice per minute of training. It segments lungs, lesions and lesion types."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.segmenter("fast", "fast_unet")
    config.preprocess.update(size=320, clahe=False, min_max=False)  # absolute HU identify ground glass
    config.preprocess.update(context_mm=2.0, level_air=True)
    config.speck_ml = 0.2
    config.augment.update(rotation=20.0, zoom=(0.75, 1.25), stretch=0.15, crop=128, lesion_focus=0.6)
    config.augment.update(paint=0.15, haze=0.05, fat=0.3)  # so that fine-tuning does not forget severe disease
    # With wider ranges, healthy lung in one CT window would look like ground glass in another.
    config.augment.update(scanner=0.5, air=(0.02, 0.18), tissue=(0.7, 1.0), gamma=0.1)
    config.loss.update(lung=0.5, kinds=0.3, even_dice=True)
    config.optimizer.update(name="muon", rate=6e-3, weight_decay=0.05)
    config.train.update(steps=9_000, device_batch=16, positive_share=0.75, validations=4)
    config.phantom.train.minutes = 1.0
    return config
