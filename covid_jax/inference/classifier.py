"""COVID-19 classification of slices, from the image and the lesion mask that a segmenter generates for it."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import TypeVar, cast

import jax
import numpy as np

from covid_jax import distributed, models
from covid_jax.backend import PyTree
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.ct.scan import Scan, Slices, Volume
from covid_jax.data.cache import PreparedDataset, prepare_dataset
from covid_jax.data.cache.shards import PreparedSlices
from covid_jax.data.case import DatasetCase
from covid_jax.data.example import Example
from covid_jax.data.fingerprints import compute_fingerprint
from covid_jax.data.ground_truth import SliceMetadata
from covid_jax.errors import UserError
from covid_jax.inference.explanations import create_explainer
from covid_jax.inference.predictor import create_streaming_predictor
from covid_jax.inference.segmenter import Segmenter, segment_lungs
from covid_jax.models.cnn import aggregate_votes
from covid_jax.quantification.result import Explanation, Summary
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.weights import Weights, load_weights
from covid_jax.settings import Config
from covid_jax.utils.filesystem import PathLike

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)
EXPLAINED_SLICE_COUNT = 6
INPUT_CHANNELS = {"image": ("image",), "mask": ("mask",), "both": ("image", "mask")}  # by `data.input`


class Classifier:
    """The classifier in `run_directory`, with the segmenter that it was trained on. `weights` default to the best."""

    def __init__(self, run_directory: PathLike, weights: Weights | None = None) -> None:
        self.weights = weights or load_weights(run_directory)
        if not self.weights.is_classifier:
            raise UserError(
                f"classifier is {run_directory}, which holds a segmenter. "
                "Pass the run directory of a classifier, such as cnn or fast_classifier."
            )
        config = self.weights.config
        self.segmenter = Segmenter(load_weights(RunDirectory(run_directory).segmenter))
        self.preprocessing = Preprocessing(**config["preprocess"])
        self.caption, self._explain = create_explainer(models.build(config), INPUT_CHANNELS[config["data"]["input"]])
        self._predict = create_class_predictor(config)
        self._variables = distributed.replicate_on_local_devices(self.weights.variables)

    def predict_probabilities(self, examples: Iterable[Example]) -> list[float]:
        """Returns each example's probability of the positive class."""
        return self._predict(self._variables, examples)

    def render_explanation(self, example: Example) -> np.ndarray:
        """Returns the BGR image that `caption` describes."""
        inputs = stack_input_channels(self.weights.config["data"]["input"], example) / np.float32(255)
        return self._explain(self._variables, inputs)

    def classify_scan(self, scan: Scan, lesion: Slices, lung: Slices) -> tuple[Summary, Explanation | None]:
        """Returns the classifier's entries of summary.json, and an explanation of the most probable slices.

        The scan's probability is the mean over `select_lung_slices`, or None if the `lung` mask is empty.
        """

        def create_example(index: int) -> Example:
            return create_classifier_example(self.preprocessing, scan.hu[index], lesion[index])

        probabilities = self.predict_probabilities(map(create_example, range(len(scan.hu))))
        slice_indices = select_lung_slices(scan, lung) if any(mask.any() for mask in lung) else []
        summary = {
            "covid_probability": fmean(probabilities[index] for index in slice_indices) if slice_indices else None,
            "slices": [
                {"name": name, "covid_probability": probability}
                for name, probability in zip(scan.get_slice_names(), probabilities, strict=True)
            ],
            "classifier": self.weights.model_id,
        }
        top_indices = sorted(slice_indices, key=lambda index: -probabilities[index])[:EXPLAINED_SLICE_COUNT]
        images = {index: self.render_explanation(create_example(index)) for index in top_indices}
        return summary, Explanation(self.caption, images) if images else None


def create_class_predictor(config: Config) -> Callable[[PyTree, Iterable[Example]], list[float]]:
    """Returns a function of `(variables, examples)` that gives each example's probability of the positive class."""
    network, input_type = models.build(config), config["data"]["input"]
    predict = create_streaming_predictor(
        lambda variables, inputs: aggregate_votes(cast(jax.Array, network.apply(variables, inputs / 255, train=False)))
    )

    def predict_probabilities(variables: PyTree, examples: Iterable[Example]) -> list[float]:
        return list(map(float, predict(variables, (stack_input_channels(input_type, example) for example in examples))))

    return predict_probabilities


def stack_input_channels(input_type: str, example: Example[ArrayT]) -> ArrayT:
    """Returns the (size, size, channels) network input. `input_type` is `data.input`: image, mask or both."""
    arrays = {"image": example.image, "mask": example.masks["lesion"]}
    return example.image.__array_namespace__().stack([arrays[name] for name in INPUT_CHANNELS[input_type]], axis=-1)


def create_classifier_example(preprocessing: Preprocessing, hu: np.ndarray, lesion: np.ndarray) -> Example:
    """Resamples one slice in HU and its binary `lesion` mask to the classifier's grid."""
    image, transform = preprocessing(hu)
    return Example(image, {"lesion": transform.apply(lesion * np.uint8(255))})


def select_lung_slices(scan: Scan, lung: Slices) -> list[int]:
    """Returns the indices of the slices that a scan's class label applies to.

    These are all images of a stack, and a volume's slices with over a quarter of the largest lung area: the label says
    nothing about the neck or abdomen.
    """
    if not isinstance(scan, Volume):
        return list(range(len(scan.hu)))
    areas = np.array([np.count_nonzero(mask) for mask in lung])
    return np.flatnonzero(areas > 0.25 * areas.max()).tolist()


def prepare_generated_masks(
    cases: Sequence[DatasetCase], segmenter: Segmenter, preprocessing: Preprocessing
) -> PreparedDataset:
    """Returns the lung slices of `cases` with the lesion masks of `segmenter`, which are generated once and cached."""

    def prepare_slices(case: DatasetCase) -> PreparedSlices:
        scan = case.read_scan()
        masks = segmenter.predict_own_masks(scan)
        needs_lungs = isinstance(scan, Volume) and not segmenter.segments_lungs
        slice_indices = select_lung_slices(scan, segment_lungs(scan) if needs_lungs else masks.get("lung", []))
        if not slice_indices:
            raise UserError(f"No lung was found in {case.image}. Remove it from the data set.")
        return [
            (
                create_classifier_example(preprocessing, scan.hu[index], masks["lesion"][index]),
                SliceMetadata(compute_fingerprint(scan.hu[index])),
            )
            for index in slice_indices
        ]

    cache_key = preprocessing, segmenter.model_id, segmenter.postprocess_params
    return prepare_dataset(cases, prepare_slices, preprocessing.size, cache_key)
