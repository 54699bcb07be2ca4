"""The training stages of the bundled weights, as overrides of `fast`. Each starts from the previous one's weights."""

from typing import NamedTuple

from ml_collections import ConfigDict

from covid_jax.configs import fast

# Small crops learn textures cheaply. The first two stages see only real lesions, so they are better teachers.
REAL_ONLY: dict[str, object] = {"augment.paint": 0.0, "augment.haze": 0.0, "augment.fat": 0.0, "train.batch_size": 16}
REAL_ONLY |= {"augment.air": (0.03, 0.24), "augment.gamma": 0.3}  # these would mask diffuse synthetic lesions
STAGES: dict[str, dict[str, object]] = {
    "first": {"augment.crop": 128, "train.steps": 5_000, "optimizer.rate": 9e-3, **REAL_ONLY},
    "second": {"augment.crop": 160, "train.steps": 3_000, "optimizer.rate": 6e-3, **REAL_ONLY},
    # Only large crops give the context to tell consolidated lung from other soft tissue.
    "third": {"augment.crop": 192, "train.steps": 4_500, "optimizer.rate": 5e-3},
    "fourth": {"augment.crop": 256, "train.steps": 5_500, "optimizer.rate": 4e-3, "train.positive_share": 0.62},
}
# These add neighbouring slices, pleural effusion and chests without COVID-19. The fifth is trained once for each fold.
FIFTH: dict[str, object] = {"preprocess.slice_offsets_mm": (-5.0, 5.0), "loss.effusion": 0.7, "augment.paint": 0.2}
FIFTH |= {"augment.crop": 224, "train.steps": 900, "optimizer.rate": 3e-3, "train.positive_share": 0.62}
SIXTH = FIFTH | {"train.steps": 2_100, "train.positive_share": 0.62, "augment.paint": 0.3, "seed": 1}


class DataSources(NamedTuple):
    """The recipe's input. Each is a data source whose manifest gives the splits."""

    lesions: str  # slices with lesion masks
    volumes: str  # thin-slice scans with lesion masks
    images: str  # slices without masks, labelled as covid or not
    chests: str  # scans without COVID-19, some with an effusion mask


def get_config() -> ConfigDict:
    """Returns the config that all stages share."""
    config = fast.get_config()
    config.augment.update(rotation=25.0, any_angle=0.05, zoom=(0.65, 1.25), stretch=0.2, bend=2.5, scanner=0.75)
    config.augment.update(paint=0.33, haze=0.15, fat=0.7)  # `fat` prevents false consolidation in the abdomen
    config.train.update(patient_balance=0.6, positive_share=0.7, average=0.1, validations=1, fine_tune=False)
    config.train.batch_size = 8
    return config
