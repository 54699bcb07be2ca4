"""Stacks of a scan's slices at given distances, which are the input of 2.5D and 3D networks.

A stack is a list of slice indices, so no slice is stored twice. Past the scan's end, the nearest slice repeats.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from covid_jax.ct.geometry import find_nearest_indices
from covid_jax.ct.scan import Scan, Volume

Item = TypeVar("Item")
TIE_BREAK = 1.001  # scales the offsets, so that one halfway between two slices selects the farther on either side


def get_slice_positions(scan: Scan) -> np.ndarray:
    """Returns each slice's distance in mm from the first, or NaN for each if the spacing of `scan` is unknown."""
    if isinstance(scan, Volume) and scan.grid.has_spacing:
        return scan.grid.axial_offsets * scan.grid.spacing[0]
    return np.full(len(scan.hu), np.nan)


def find_stack_indices(positions_mm: np.ndarray, index: int, offsets_mm: ArrayLike) -> np.ndarray:
    """Returns the slices nearest to `offsets_mm` from slice `index`, which repeats if its position is NaN."""
    if np.isnan(positions_mm[index]):
        return np.full(np.shape(offsets_mm), index)
    return find_nearest_indices(positions_mm, positions_mm[index] + TIE_BREAK * np.asarray(offsets_mm))


def stream_stacks(items: Iterable[Item], stacks: Iterable[Sequence[int] | np.ndarray]) -> Iterator[list[Item]]:
    """Yields the `items` at the indices of each of `stacks`, and retains none below a stack's smallest index."""
    remaining, window = enumerate(items), dict[int, Item]()
    for indices in stacks:
        while max(indices) not in window:
            window.update([next(remaining)])
        first_index = min(indices)
        window = {index: item for index, item in window.items() if index >= first_index}
        yield [window[index] for index in indices]


class StackFinder:
    """`find_stack_indices` for the slices of many scans. `scans` has each scan's indices into `positions_mm`."""

    def __init__(self, scans: Iterable[Sequence[int]], positions_mm: Sequence[float]) -> None:
        self._locations: dict[int, tuple[np.ndarray, np.ndarray, int]] = {}
        for scan in scans:
            indices, positions = np.array(scan), np.array([positions_mm[index] for index in scan])
            self._locations |= {index: (indices, positions, rank) for rank, index in enumerate(scan)}

    def __call__(self, index: int, offsets_mm: ArrayLike) -> np.ndarray:
        indices, positions_mm, rank = self._locations[index]
        return indices[find_stack_indices(positions_mm, rank, offsets_mm)]
