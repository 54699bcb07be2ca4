"""Loss functions for segmentation and classification, computed in float32."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from covid_jax import registry
from covid_jax.backend import PyTree
from covid_jax.data.targets import LESION, get_channel_names, get_targets
from covid_jax.errors import UserError
from covid_jax.training.tasks.task import Losses

SMALL_LESION_FRACTION = 0.05  # of a slice's area; smaller lesions all get about the same weight per pixel


def compute_dice_loss(logits: Array, labels: Array, weights: Array | float = 1.0) -> Array:
    """Returns 1 - (2 sum(p y) + 1) / (sum(p) + sum(y) + 1) over the whole batch, with p and y scaled by `weights`."""
    probabilities, labels = jax.nn.sigmoid(logits) * weights, labels * weights
    return 1 - (2 * jnp.sum(probabilities * labels) + 1) / (jnp.sum(probabilities) + jnp.sum(labels) + 1)


def compute_slice_weights(labels: Array) -> Array:
    """Returns a weight for each example, with a mean of 1, so that a large lesion does not dominate Dice."""
    weights = 1 / (labels.mean(axis=tuple(range(1, labels.ndim)), keepdims=True) + SMALL_LESION_FRACTION)
    return weights / weights.mean()


def compute_cross_entropy(logits: Array, labels: Array, weights: Array | float = 1.0) -> Array:
    return jnp.mean(weights * optax.sigmoid_binary_cross_entropy(logits, labels))


def compute_margin_loss(lengths: Array, one_hot_labels: Array) -> Array:
    """Returns the margin loss of (batch, classes) capsule `lengths` (Sabour et al. 2017, equation 4)."""
    present, absent = jax.nn.relu(0.9 - lengths) ** 2, jax.nn.relu(lengths - 0.1) ** 2
    return (one_hot_labels * present + 0.5 * (1 - one_hot_labels) * absent).sum(axis=-1).mean()


def compute_segmentation_losses(config: ConfigDict, logits: Array, heads: PyTree, batch: PyTree) -> Losses:
    """Returns each term of the lesion loss, and one total for each other target, weighted by `config.loss`.

    `logits` is (batch, height, width, classes). Each term is averaged over it and the deep supervision `heads`.
    """
    targets, outputs = get_targets(config), [logits, *jax.tree.leaves(heads)]

    def compute_terms(name: str, pixel_weights: Array | float = 1.0, dice_weights: Array | float = 1.0) -> Losses:
        labels, valid_mask, channel = batch[name], batch[f"{name}_known"], get_channel_names(targets).index(name)
        functions = {
            "cross_entropy": lambda output: compute_cross_entropy(output, labels, valid_mask * pixel_weights),
            "dice": lambda output: compute_dice_loss(output, labels, valid_mask * dice_weights),
            "l1": lambda output: jnp.mean(valid_mask * jnp.abs(jax.nn.sigmoid(output) - labels)),
        }
        return {
            term: config.loss[term] * sum(function(output[..., channel]) for output in outputs) / len(outputs)
            for term, function in functions.items()
            if config.loss[term]
        }

    slice_weights = compute_slice_weights(batch[LESION.name]) if config.loss.get("even_dice") else 1.0
    losses = compute_terms(LESION.name, batch.get("weights", 1.0), slice_weights)
    for target in targets[1:]:
        total = sum(loss for name in target.classes for loss in compute_terms(name).values())
        losses[target.name] = config.loss[target.name] * total / len(target.classes)
    return losses | compute_custom_losses(config, outputs, batch)


def compute_custom_losses(config: ConfigDict, outputs: list[Array], batch: PyTree) -> Losses:
    """Returns each weighted term of `config.custom_losses` on the lesion's channel, averaged over `outputs`."""
    losses, labels, valid_mask = {}, batch[LESION.name], batch[f"{LESION.name}_known"]
    for name, term in config.get("custom_losses", {}).items():
        if weight := term.get("weight", 1.0):
            values = [registry.get_function(term["function"])(output[..., 0], labels, valid_mask) for output in outputs]
            if values[0] is None or jnp.shape(values[0]):
                result = "None" if values[0] is None else f"an array of shape {jnp.shape(values[0])}"
                raise UserError(f"The loss function {term['function']} returned {result}. It must return a scalar.")
            losses[name] = weight * jnp.mean(jnp.stack(values))
    return losses


def compute_classification_losses(config: ConfigDict, logits: Array, heads: PyTree, batch: PyTree) -> Losses:
    """Returns the cross-entropy of (batch, patches) `logits` or a CapsNet's margin and reconstruction losses."""
    labels = batch["label"]
    if "capsules" not in heads:
        return {"cross_entropy": compute_cross_entropy(logits, jnp.broadcast_to(labels[:, None], logits.shape))}
    (capsules,), one_hot_labels = heads["capsules"], jnp.stack([1 - labels, labels], axis=-1)
    squared_error = jnp.sum((capsules["reconstructions"] - batch["input"][:, None]) ** 2, axis=(2, 3, 4))
    return {
        "margin": compute_margin_loss(capsules["lengths"], one_hot_labels),
        "reconstruction": config.loss.reconstruction * jnp.sum(one_hot_labels * squared_error, axis=-1).mean(),
    }
