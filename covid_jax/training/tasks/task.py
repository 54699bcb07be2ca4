"""The interface between the training loop and a task, and the forward pass and optimizers that all tasks share."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from covid_jax import backend
from covid_jax.backend import PyTree

Losses = dict[str, Array]
LossFunction = Callable[[Array, PyTree, PyTree], Losses]  # (logits, auxiliary heads, batch) -> scalar terms


class Task(NamedTuple):
    """Two pure functions over a state: a dict whose "model" entry holds the network's Flax variables."""

    init: Callable[[Array, PyTree], PyTree]  # (key, batch) -> state
    # (state, batch, key, progress from 0 to 1) -> (state, losses)
    train_step: Callable[[PyTree, PyTree, Array, Array], tuple[PyTree, Losses]]


def init_variables(network: nn.Module, key: Array, inputs: Array) -> PyTree:
    variables = network.init(key, inputs[:1], train=True)
    return {collection: variables[collection] for collection in ("params", "batch_stats") if collection in variables}


def apply_network(
    network: nn.Module, variables: PyTree, params: PyTree, inputs: Array, key: Array
) -> tuple[Array, PyTree, PyTree]:
    """Runs a training pass with `params`. Returns float32 logits and sown heads, and the updated batch statistics."""
    variables, inputs = variables | {"params": params}, inputs.astype(backend.get_compute_dtype())
    logits, new = network.apply(variables, inputs, train=True, rngs={"dropout": key}, mutable=["batch_stats", "heads"])
    logits, heads = jax.tree.map(lambda output: output.astype(jnp.float32), (logits, new.get("heads", {})))
    return logits, heads, {name: collection for name, collection in new.items() if name != "heads"}


def create_optimizer(config: ConfigDict) -> optax.GradientTransformation:
    """Returns Muon, AdamW or Adam at the peak learning rate, for a config section such as `config.optimizer`."""
    if config.name == "muon":
        return optax.contrib.muon(
            config.rate,
            beta=config.beta1,
            adam_b2=config.beta2,
            weight_decay=config.weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda params: jax.tree.map(_get_muon_dimensions, params),
        )
    if config.weight_decay:
        mask_kernels = lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params)  # noqa: E731
        return optax.adamw(config.rate, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=mask_kernels)
    return optax.adam(config.rate, config.beta1, config.beta2)


def _get_muon_dimensions(param: Array) -> optax.contrib.MuonDimensionNumbers | None:
    """Muon orthogonalizes a convolution kernel as a (fan-in, outputs) matrix. Thin ones get None: Adam."""
    return optax.contrib.MuonDimensionNumbers((0, 1, 2), 3) if param.ndim == 4 and min(param.shape[2:]) > 2 else None


def compute_learning_rate_scale(schedule: str, progress: Array) -> Array | float:
    """Returns the learning rate multiplier. "decay" warms up over the first 4% and falls linearly over the last 70%.

    It depends on `progress`, not on the step, so that a run measured in minutes also completes its decay.
    """
    if schedule == "constant":
        return 1.0
    return jnp.minimum(0.05 + progress / 0.04, 1) * jnp.clip((1 - progress) / 0.7, 0.01, 1)


def apply_gradients(
    config: ConfigDict, params: PyTree, grads: PyTree, opt_state: PyTree, progress: Array
) -> tuple[PyTree, PyTree]:
    """Takes one step of the optimizer that `config` describes. Returns the new `params` and `opt_state`."""
    updates, opt_state = create_optimizer(config).update(grads, opt_state, params)
    updates = optax.tree.scale(compute_learning_rate_scale(config.schedule, progress), updates)
    return optax.apply_updates(params, updates), opt_state


def single_network_task(network: nn.Module, optimizer: ConfigDict, objective: LossFunction) -> Task:
    """Returns a task that minimizes the sum of the terms of `objective(logits, heads, batch)` over one `network`."""

    def init_state(key: Array, batch: PyTree) -> PyTree:
        variables = init_variables(network, key, batch["input"])
        return {"model": variables, "opt_state": create_optimizer(optimizer).init(variables["params"])}

    def train_step(state: PyTree, batch: PyTree, key: Array, progress: Array) -> tuple[PyTree, Losses]:
        def compute_loss(params: PyTree) -> tuple[Array, PyTree]:
            logits, heads, batch_stats = apply_network(network, state["model"], params, batch["input"], key)
            losses = objective(logits, heads, batch)
            return jnp.asarray(sum(losses.values())), (losses, batch_stats)

        grads, (losses, batch_stats) = jax.grad(compute_loss, has_aux=True)(state["model"]["params"])
        params, opt_state = apply_gradients(optimizer, state["model"]["params"], grads, state["opt_state"], progress)
        return {"model": {"params": params, **batch_stats}, "opt_state": opt_state}, losses

    return Task(init_state, train_step)
