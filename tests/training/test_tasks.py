import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from covid_jax import backend, models
from covid_jax.models.cnn import aggregate_votes
from covid_jax.models.pix2pix import PatchGAN
from covid_jax.settings import load_config
from covid_jax.training.tasks import TASKS
from covid_jax.training.tasks.adversarial import compute_discriminator_loss, compute_l2_penalty
from covid_jax.training.tasks.losses import compute_margin_loss, compute_segmentation_losses
from covid_jax.training.tasks.task import apply_network, create_optimizer


def make_batch(size):
    image = np.random.default_rng(0).random((2, size, size), np.float32)
    labels = {"lesion": image > 0.8, "lung": image > 0.3, "lesion_known": image >= 0, "lung_known": image > 0.1}
    labels |= {name + suffix: image > 0.9 for name in ("ground_glass", "consolidation") for suffix in ("", "_known")}
    return jax.tree.map(np.float32, {"input": image[..., None], "label": np.array([1, 0]), **labels})


def make_loss_config(**weights):
    return ConfigDict({"loss": weights | {"even_dice": False}})


def test_segmentation_losses_match_hand_computed_values():
    config = make_loss_config(cross_entropy=2, dice=3, l1=5, lung=0.5)
    logits = jnp.log(jnp.array([[3.0, 3.0], [1.0, 1.0]])).reshape(1, 1, 2, 2)
    names = ("lesion", "lesion_known", "lung", "lung_known")
    batch = {name: np.float32([[[1, name.endswith("known")]]]) for name in names}
    expected = {"cross_entropy": -np.log(0.75 * 0.5), "dice": 3 * (1 - 2.5 / 3.25), "l1": 5 * 0.375}
    expected["lung"] = sum(expected.values()) / 2
    assert compute_segmentation_losses(config, logits, {}, batch) == pytest.approx(expected)


def test_unlabelled_pixels_have_no_gradient():
    batch, config = make_batch(8), make_loss_config(cross_entropy=1, dice=1, l1=1, lung=1)
    grads = jax.grad(lambda logits: compute_segmentation_losses(config, logits, {}, batch)["lung"])(
        jnp.zeros((2, 8, 8, 2))
    )
    np.testing.assert_array_equal(np.sign(grads[..., 1]), batch["lung_known"] * (1 - 2 * batch["lung"]))


def test_discriminator_and_margin_losses_match_hand_computed_values():
    loss = compute_discriminator_loss(jnp.zeros(4), jnp.zeros(4), jax.random.key(0), 0.0)
    assert loss == pytest.approx(np.log(2) + 1 - 5 / 9)
    assert compute_margin_loss(jnp.array([[0.5, 0.3]]), jnp.array([[1, 0]])) == pytest.approx(0.4**2 + 0.5 * 0.2**2)


@pytest.mark.parametrize("beta2", [0.5, 0.999])
def test_muon_orthogonalizes_kernels_and_uses_adam_for_biases(beta2):
    config = load_config("fast", {"optimizer.beta2": beta2, "optimizer.weight_decay": 0.0})
    optimizer = create_optimizer(config.optimizer)
    kernel = np.random.default_rng(0).standard_normal((3, 3, 4, 4), np.float32) * np.float32([1, 2, 4, 8])
    grads = {"kernel": kernel, "bias": np.ones(4)}
    updates, state = optimizer.update(grads, optimizer.init(grads), grads)
    assert np.linalg.cond(updates["kernel"].reshape(36, 4)) < 2 < np.linalg.cond(kernel.reshape(36, 4))
    assert optax.tree.get(state, "nu")["bias"] == pytest.approx([1 - beta2] * 4, rel=1e-3)


@given(st.lists(st.sampled_from([-3.0, -0.2, 0.5, 4.0]), min_size=4, max_size=4))
def test_patches_vote_by_majority_and_the_mean_probability_breaks_ties(logits):
    vote_count, mean = sum(logit > 0 for logit in logits), np.mean(1 / (1 + np.exp(-np.array(logits))))
    assert bool(aggregate_votes(jnp.array(logits)) > 0.5) == (vote_count > 2 or (vote_count == 2 and mean > 0.5))


def test_gan_gradients_match_those_of_two_separate_losses():
    overrides = {"adversary.noise": 0.0, "adversary.label_smoothing": 0.0, "adversary.weight": 50.0}
    config = load_config("unet_gan", overrides | {"model.width": 0.0625})
    task, batch, key = TASKS["adversarial"](config), make_batch(32), jax.random.key(0)
    generator, discriminator = models.build(config), PatchGAN(0.0625)
    state = backend.jit(task.init)(backend.make_init_key(0), batch)

    def compute_losses(g_params, d_params):
        logits = apply_network(generator, state["model"], g_params, batch["input"], key)[0]
        masks = batch["lesion"], jax.nn.sigmoid(logits[..., 0])
        pairs = (jnp.stack([batch["input"][..., 0], mask], -1) for mask in masks)
        real, fake = (apply_network(discriminator, state["discriminator"], d_params, pair, key)[0] for pair in pairs)
        g_loss = 50 * jax.nn.softplus(-fake).mean() + sum(
            compute_segmentation_losses(config, logits, {}, batch).values()
        )
        return g_loss, compute_discriminator_loss(real, fake, key, 0.0) + 1e-4 * compute_l2_penalty(d_params)

    def compute_gradients(g_params, d_params):
        g_grads = jax.grad(lambda params: compute_losses(params, d_params)[0])(g_params)
        return g_grads, jax.grad(lambda params: compute_losses(g_params, params)[1])(d_params)

    g_grads, d_grads = backend.jit(compute_gradients)(state["model"]["params"], state["discriminator"]["params"])
    new_state, _ = backend.jit(task.train_step)(state, batch, key, 0.5)
    # After one step, Adam's first moment is (1 - beta1) times the gradient.
    for name, beta1, grads in (("opt_state", 0.9, g_grads), ("discriminator_opt_state", 0.5, d_grads)):
        moment, expected = ravel_pytree(new_state[name][0].mu)[0], ravel_pytree(grads)[0]
        np.testing.assert_allclose(moment / (1 - beta1), expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "size"), [("fast", 32), ("resnet_unet", 32), ("cgan", 256), ("patch_cnn", 128), ("capsnet", 28)]
)
def test_steps_lower_for_accelerators_in_mixed_precision(name, size, monkeypatch):
    monkeypatch.setattr(backend, "is_cpu_backend", lambda: False)
    config = load_config(name)
    task, batch, key = TASKS[config.task](config), make_batch(size), jax.random.key(0)
    state = jax.eval_shape(task.init, key, batch)
    exported = jax.export.export(jax.jit(task.train_step), platforms=["tpu", "cuda"])(state, batch, key, 0.5)
    assert "bf16" in exported.mlir_module()
    assert {str(output.dtype) for output in exported.out_avals} == {"float32", "int32"}
