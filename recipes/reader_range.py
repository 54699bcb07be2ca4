"""Fits `READER_ODDS_RATIO`: the odds that a liberal team of readers labels lung as lesion, over a conservative team's.

usage: python -m recipes.reader_range MANIFEST

The manifest lists images, with the columns `mask` (the conservative team), `second_mask` (the liberal team), `lung`,
`patient` and `split`. Test patients are printed, but excluded from the fit.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image


def main(manifest: Path) -> None:
    pixel_counts: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(3))
    for row in csv.DictReader(manifest.read_text().splitlines()):
        if row["second_mask"]:
            paths = (manifest.parent / row[column] for column in ("mask", "second_mask", "lung"))
            conservative, liberal, lung = (np.asarray(Image.open(path)) > 0 for path in paths)
            lung |= conservative | liberal
            pixel_counts[row["patient"], row["split"]] += conservative.sum(), liberal.sum(), lung.sum()
    log_odds_ratios = []
    for (patient, split), counts in pixel_counts.items():
        fractions = counts[:2] / counts[2]
        odds = fractions / (1 - fractions)
        print(f"{patient} ({split}): {fractions[0]:.1%} and {fractions[1]:.1%}, odds ratio {odds[1] / odds[0]:.2f}")
        if split != "test":
            log_odds_ratios.append(np.log(odds[1] / odds[0]))
    print(f"READER_ODDS_RATIO = {np.exp(np.mean(log_odds_ratios)):.2f}, from {len(log_odds_ratios)} patients")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
