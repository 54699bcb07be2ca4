"""Conditional GAN training: any segmenter is the generator, and a PatchGAN is the discriminator."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from covid_jax import models
from covid_jax.backend import PyTree
from covid_jax.models.pix2pix import PatchGAN
from covid_jax.training.tasks.losses import compute_cross_entropy, compute_dice_loss, compute_segmentation_losses
from covid_jax.training.tasks.task import Losses, Task, apply_gradients, apply_network, create_optimizer, init_variables


def compute_discriminator_loss(real_logits: Array, fake_logits: Array, key: Array, smoothing: float) -> Array:
    """Returns cross-entropy plus Dice loss over both patch maps, with labels up to `smoothing` away from 1 and 0."""
    logits = jnp.stack([real_logits, fake_logits])
    label_noise = jax.random.uniform(key, logits.shape, maxval=smoothing)
    labels = jnp.stack([1 - label_noise[0], label_noise[1]])
    return compute_cross_entropy(logits, labels) + compute_dice_loss(logits, labels)


def compute_l2_penalty(params: PyTree) -> Array:
    """Returns the sum of squares of the kernels in `params`. Biases and normalization scales are excluded."""
    return jnp.asarray(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params) if leaf.ndim > 1))


def create_adversarial_task(config: ConfigDict) -> Task:
    """Returns a task that updates the generator (`g_`) and the discriminator (`d_`) simultaneously in each step."""
    d_config, generator = config.adversary, models.build(config)
    discriminator = PatchGAN(config.model.width, d_config.init_deviation)

    def stack_d_input(batch: PyTree, mask: Array) -> Array:
        """Appends `mask` to the image as a channel. Unlabelled pixels are 0 in real and generated masks alike."""
        inputs = jnp.concatenate([batch["input"], (mask * batch["lesion_known"])[..., None]], axis=-1)
        return jax.lax.collapse(inputs, 0, -3)  # a 3D patch is judged slice by slice

    def init_state(key: Array, batch: PyTree) -> PyTree:
        keys = jax.random.split(key)
        g_variables = init_variables(generator, keys[0], batch["input"])
        d_variables = init_variables(discriminator, keys[1], stack_d_input(batch, batch["lesion"]))
        return {
            "model": g_variables,
            "opt_state": create_optimizer(config.optimizer).init(g_variables["params"]),
            "discriminator": d_variables,
            "discriminator_opt_state": create_optimizer(d_config.optimizer).init(d_variables["params"]),
        }

    def train_step(state: PyTree, batch: PyTree, key: Array, progress: Array) -> tuple[PyTree, Losses]:
        dropout_key, real_key, fake_key, label_key = jax.random.split(key, 4)
        g_params, d_params = state["model"]["params"], state["discriminator"]["params"]
        g_opt_state, d_opt_state = state["opt_state"], state["discriminator_opt_state"]

        def apply_generator(params: PyTree) -> tuple[PyTree, PyTree]:
            logits, heads, batch_stats = apply_network(generator, state["model"], params, batch["input"], dropout_key)
            losses = compute_segmentation_losses(config, logits, heads, batch)
            return (jax.nn.sigmoid(logits[..., 0]), sum(losses.values())), (losses, batch_stats)

        def apply_discriminator(noise_key: Array, params: PyTree, mask: Array) -> Array:
            inputs = stack_d_input(batch, mask)
            inputs += d_config.noise * jax.random.normal(noise_key, inputs.shape)
            return apply_network(discriminator, state["discriminator"], params, inputs, noise_key)[0]

        def compute_g_loss(fake_logits: Array) -> Array:
            return d_config.weight * compute_cross_entropy(fake_logits, jnp.ones_like(fake_logits))

        def compute_d_loss(params: PyTree, fake_logits: Array) -> Array:
            real_logits = apply_discriminator(real_key, params, batch["lesion"])
            loss = compute_discriminator_loss(real_logits, fake_logits, label_key, d_config.label_smoothing)
            return loss + d_config.l2 * compute_l2_penalty(params)

        # Both gradients are taken at the same parameters, so they share the forward passes over the generated mask.
        (mask, _), g_vjp, (losses, batch_stats) = jax.vjp(apply_generator, g_params, has_aux=True)
        fake_logits, d_vjp = jax.vjp(partial(apply_discriminator, fake_key), d_params, mask)
        g_loss, cotangent = jax.value_and_grad(compute_g_loss)(fake_logits)
        (g_grads,) = g_vjp((d_vjp(cotangent)[1], jnp.ones(())))
        d_loss, (direct_grads, cotangent) = jax.value_and_grad(compute_d_loss, (0, 1))(d_params, fake_logits)
        d_grads = optax.tree.add(direct_grads, d_vjp(cotangent)[0])

        g_params, g_opt_state = apply_gradients(config.optimizer, g_params, g_grads, g_opt_state, progress)
        d_params, d_opt_state = apply_gradients(d_config.optimizer, d_params, d_grads, d_opt_state, progress)
        state = {
            "model": {"params": g_params, **batch_stats},
            "opt_state": g_opt_state,
            "discriminator": state["discriminator"] | {"params": d_params},
            "discriminator_opt_state": d_opt_state,
        }
        return state, losses | {"adversarial": g_loss, "discriminator": d_loss}

    return Task(init_state, train_step)
