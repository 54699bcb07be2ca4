"""Training tasks. `TASKS[config.task](config)` returns a `Task`: pure `init` and `train_step` functions."""

from functools import partial

from ml_collections import ConfigDict

from covid_jax import models
from covid_jax.training.tasks.adversarial import create_adversarial_task
from covid_jax.training.tasks.losses import compute_classification_losses, compute_segmentation_losses
from covid_jax.training.tasks.task import Task, single_network_task


def create_segmentation_task(config: ConfigDict) -> Task:
    return single_network_task(models.build(config), config.optimizer, partial(compute_segmentation_losses, config))


def create_classification_task(config: ConfigDict) -> Task:
    return single_network_task(models.build(config), config.optimizer, partial(compute_classification_losses, config))


TASKS = {
    "supervised": create_segmentation_task,
    "adversarial": create_adversarial_task,
    "classification": create_classification_task,
}
