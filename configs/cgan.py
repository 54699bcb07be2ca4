"""Ngong and Baykan's cGAN-UNet."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    generator = common.segmenter("cgan", "cgan_unet", init_deviation=0.02, output_bias=-3.0, per_slice=False)
    config = common.against_patchgan(generator, "cgan")
    config.optimizer = common.PAPER_ADAM
    config.train.update(steps=130_800, device_batch=2, positive_share=0.8, average=0.1, validations=6)
    # The demo: an eighth of the channels converges on one CPU core in minutes, at 20 times the paper's learning rate.
    config.phantom = {"model": {"width": 0.125}, "optimizer": {"rate": 2e-3}, "train": {"steps": 600, "validations": 4}}
    config.phantom.loss = {"lung": 0.2}  # the bundled model's lungs, learned on real CT, would clip synthetic lesions
    return config
