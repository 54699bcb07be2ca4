"""Trains the view classifier, and writes WORKDIR/views.safetensors.

usage: python -m recipes.views LESIONS VOLUMES IMAGES CHESTS WORKDIR

The arguments are those of `python -m recipes`. It prints the rejection rates of the validation and test patients.
"""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
import optax
from safetensors.numpy import save

from covid_jax import runtime
from covid_jax.ct import view_classifier
from covid_jax.ct.view_classifier import CHANNELS, INPUT_SIZE, KERNEL_SIZE, VIEWS, compute_logits, preprocess_image
from covid_jax.models.layers import convolve
from covid_jax.utils import filesystem
from recipes.view_images import ViewImages, augment_image, load_view_images

CREDIT = "Trained on the data that MODEL_CARD.md credits. CC BY-NC-SA 4.0."
HIDDEN_SIZE = 64
STEP_COUNT, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 1_750, 64, 3e-3, 0.1
VIEW_SHARES = (0.5, 0.2, 0.16, 0.14)  # of a batch, in the order of VIEWS
THRESHOLD_MARGIN = 3.0  # log-odds above the least typical axial image of the validation patients
AUGMENTED_QUANTILE, AUGMENTED_COPY_COUNT = 0.999, 4  # the threshold also passes this share of their augmented copies

Parameters = dict[str, jax.Array]


def train_view_classifier(sources: Sequence[str], workdir: Path) -> None:
    """Trains on the training patients of the data `sources`, and sets the threshold on their validation patients."""
    examples = load_view_images(sources, workdir / "views.npz")
    weights = fit_weights(examples.select_split("train"))
    weights["threshold"] = select_threshold(weights, examples.select_split("val"))
    filesystem.write_atomic(workdir / "views.safetensors", save(weights, {"credit": CREDIT}))
    for split in ("val", "test"):
        print(f"Split: {split}")
        print_rejection_rates(weights, examples.select_split(split))


def initialize_weights(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Returns He normal kernels and zero biases."""
    shapes: dict[str, tuple[int, ...]] = {
        f"conv{index}": (KERNEL_SIZE, KERNEL_SIZE, *pair) for index, pair in enumerate(pairwise((1, *CHANNELS)))
    }
    shapes["hidden"] = (INPUT_SIZE // 2 ** len(CHANNELS)) ** 2 * CHANNELS[-1], HIDDEN_SIZE
    shapes["output"] = HIDDEN_SIZE, len(VIEWS)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.kernel"] = rng.normal(0, (2 / np.prod(shape[:-1])) ** 0.5, shape).astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(shape[-1], np.float32)
    return weights


def fit_weights(examples: ViewImages) -> dict[str, np.ndarray]:
    """Minimizes the cross-entropy on augmented `examples`."""
    rng = np.random.default_rng(0)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(STEP_COUNT, LEARNING_RATE, 0.1), weight_decay=WEIGHT_DECAY)

    def compute_loss(parameters: Parameters, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = compute_logits(parameters, images, partial(convolve, stride=2, padding=1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def train_step(
        parameters: Parameters, state: optax.OptState, images: jax.Array, labels: jax.Array
    ) -> tuple[Parameters, optax.OptState, jax.Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, images, labels)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    parameters = initialize_weights(rng)
    state, losses = jax.jit(optimizer.init)(parameters), []
    probabilities = (VIEW_SHARES / np.bincount(examples.labels))[examples.labels]
    for step, indices in enumerate(rng.choice(len(probabilities), (STEP_COUNT, BATCH_SIZE), p=probabilities), 1):
        images = np.stack([preprocess_image(image) for image in augment_examples(examples, indices, rng)])
        parameters, state, loss = train_step(parameters, state, images, examples.labels[indices])
        losses.append(loss)
        if step % 250 == 0:
            print(f"Step {step}: loss {np.mean(losses[-250:]):.3f}", flush=True)
    return jax.device_get(parameters)


def augment_examples(examples: ViewImages, indices: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    return [augment_image(examples.images[index], VIEWS[examples.labels[index]], rng) for index in indices]


def score_images(weights: Mapping[str, np.ndarray], images: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Returns the log-odds that each of the uint8 `images` is not axial, as `predict` computes them."""
    batches = np.array_split(np.stack([preprocess_image(image) for image in images]), -(-len(images) // BATCH_SIZE))
    logits = [compute_logits(weights, batch, view_classifier.convolve_stride2) for batch in batches]
    return view_classifier.compute_non_axial_log_odds(np.concatenate(logits))


def select_threshold(weights: Mapping[str, np.ndarray], validation: ViewImages) -> np.ndarray:
    """Returns log-odds that no axial image of `validation` comes near."""
    indices = np.flatnonzero(validation.labels == 0)
    augmented = augment_examples(validation, indices.repeat(AUGMENTED_COPY_COUNT), np.random.default_rng(0))
    with_margin = score_images(weights, validation.images[indices]).max() + THRESHOLD_MARGIN
    return np.array(max(with_margin, np.quantile(score_images(weights, augmented), AUGMENTED_QUANTILE)), np.float32)


def print_rejection_rates(weights: Mapping[str, np.ndarray], examples: ViewImages) -> None:
    """Prints for each view how many of `examples` are rejected, unmodified and augmented."""
    print(f"Threshold: {weights['threshold']:.2f}")
    for label, view in enumerate(VIEWS):
        indices = np.flatnonzero(examples.labels == label)
        scores = score_images(weights, examples.images[indices])
        augmented_scores = score_images(weights, augment_examples(examples, indices, np.random.default_rng(1)))
        print(
            f"{view}: {np.sum(scores > weights['threshold'])} of {len(indices)} images of "
            f"{len(set(examples.patients[indices]))} patients rejected (log-odds {scores.min():.1f} to "
            f"{scores.max():.1f}), and {np.sum(augmented_scores > weights['threshold'])} when augmented"
        )


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    runtime.tune_process()
    train_view_classifier(sys.argv[1:5], Path(sys.argv[5]))
