"""Near-duplicate detection: perceptual hashes of slices that survive re-encoding, resizing and flipping."""

import base64
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from covid_jax.ct.intensity import window
from covid_jax.ct.scan import hash_slice

# A sketch is the sign bits of a band of DCT coefficients. The band resolves vessels, which differ between patients.
THUMBNAIL_SIZE, FREQUENCIES = 96, np.arange(24, 48)
SKETCH_BITS = len(FREQUENCIES) ** 2
# Maximum fraction of differing bits between duplicates. Resizing changes more bits than the step to the next slice of a
# thin-slice scan, but that slice has the same shape. Slices of different patients differ in over 25%.
MAX_DISTANCE_SAME_SHAPE, MAX_DISTANCE_RESIZED = 0.045, 0.16
TABLE_COUNT, CHUNK_SIZE = 64, 1024
# Flipping an axis negates its odd frequencies, so each of the four flips is an XOR mask.
FLIP_MASKS = np.packbits(
    [((FREQUENCIES[:, None] * rows + FREQUENCIES * columns) % 2).ravel() for rows in (0, 1) for columns in (0, 1)], 1
)


def compute_fingerprint(hu: np.ndarray) -> str:
    """Returns "<exact hash> <shape> <sketch>" for the 2D slice `hu`. The image cannot be reconstructed from it.

    A slice without a body gets only the exact hash, because the CT table looks the same for all patients.
    """
    thumbnail = cv2.resize(window(hu).astype(np.float32), (THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    band = cv2.dct(thumbnail)[np.ix_(FREQUENCIES, FREQUENCIES)]
    if np.median(np.abs(band)) < 1 or np.mean(thumbnail > thumbnail.max() / 2) < 0.05:
        return hash_slice(hu)
    return f"{hash_slice(hu)} {hu.shape[0]}x{hu.shape[1]} {base64.b64encode(np.packbits(band > 0).data).decode()}"


def get_exact_hash(fingerprint: str) -> str:
    """Returns the exact hash in `fingerprint`. Fingerprints stored by earlier releases consist of it alone."""
    return fingerprint.partition(" ")[0]


class DuplicateIndex:
    """Locality-sensitive hashing of `fingerprints`: each table is keyed on a random subset of the sketch's bits."""

    def __init__(self, fingerprints: Sequence[str]) -> None:
        self._by_exact_hash = {get_exact_hash(text): index for index, text in enumerate(fingerprints) if text}
        self._indices, self._shapes, self._sketches = _parse_sketches(fingerprints)
        # A bucket stores one slice, and keys are wide enough for rare collisions, so a lookup takes constant time.
        key_bits = max(len(self._indices).bit_length() + 2, 12)
        rng = np.random.default_rng(0)
        self._sampled_bits = np.array([rng.permutation(SKETCH_BITS)[:key_bits] for _ in range(TABLE_COUNT)])
        self._tables = np.full((TABLE_COUNT, 2**key_bits), -1, np.int32)
        for start in range(0, len(self._indices), CHUNK_SIZE):
            keys = self._compute_keys(self._sketches[start : start + CHUNK_SIZE])
            self._tables[np.arange(TABLE_COUNT), keys] = np.arange(start, start + len(keys))[:, None]

    def find_matches(self, queries: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yields (index in `queries`, index in the stored fingerprints) for each duplicate, possibly repeatedly."""
        for index, exact_hash in enumerate(map(get_exact_hash, queries)):
            if exact_hash in self._by_exact_hash:
                yield index, self._by_exact_hash[exact_hash]
        indices, shapes, sketches = _parse_sketches(queries)
        for start in range(0, len(indices), CHUNK_SIZE):
            keys = self._compute_keys(sketches[start : start + CHUNK_SIZE])
            for flip_mask, flip_keys in zip(FLIP_MASKS, self._compute_keys(FLIP_MASKS), strict=True):
                candidates = self._tables[np.arange(TABLE_COUNT), keys ^ flip_keys]
                rows, tables = np.nonzero(candidates >= 0)
                query, stored = np.divmod(np.unique((rows + start) * 2**32 + candidates[rows, tables]), 2**32)
                difference = sketches[query] ^ flip_mask ^ self._sketches[stored]
                limit = np.where(shapes[query] == self._shapes[stored], MAX_DISTANCE_SAME_SHAPE, MAX_DISTANCE_RESIZED)
                matches = np.bitwise_count(difference.view(np.uint64)).sum(1) <= SKETCH_BITS * limit
                yield from zip(indices[query[matches]].tolist(), self._indices[stored[matches]].tolist(), strict=True)

    def _compute_keys(self, sketches: np.ndarray) -> np.ndarray:
        """Returns the bucket of each sketch in each table, with shape (len(sketches), TABLE_COUNT)."""
        return np.unpackbits(sketches, axis=1)[:, self._sampled_bits] @ (1 << np.arange(self._sampled_bits.shape[1]))


def _parse_sketches(fingerprints: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the indices, shape strings and packed sketches of those `fingerprints` that have a sketch."""
    fields = {index: text.split(" ") for index, text in enumerate(fingerprints) if " " in text}
    packed = b"".join(base64.b64decode(sketch) for *_, sketch in fields.values())
    shapes = np.array([shape for _, shape, _ in fields.values()], str)
    return np.array(list(fields), int), shapes, np.frombuffer(packed, np.uint8).reshape(-1, SKETCH_BITS // 8)
