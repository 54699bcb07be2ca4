"""The names and display colours of the segments in the segmentation files that the program writes."""

from typing import NamedTuple

from covid_jax.ct.scan import LEFT, RIGHT


class OutputSegment(NamedTuple):
    name: str  # `label_names.classify_name` must map it back to the same structure
    mask_name: str
    value: int  # the label in that mask
    colour: tuple[int, int, int]  # sRGB, from 0 to 255


OUTPUT_SEGMENTS = (
    OutputSegment("Lesion", "lesion", 1, (255, 90, 60)),
    OutputSegment("Left lung", "lung", LEFT, (77, 184, 255)),
    OutputSegment("Right lung", "lung", RIGHT, (90, 200, 170)),
    OutputSegment("Ground glass", "kinds", 1, (250, 210, 60)),
    OutputSegment("Consolidation", "kinds", 2, (217, 60, 255)),
    OutputSegment("Pleural effusion", "effusion", 1, (60, 80, 220)),
    OutputSegment("Left upper lobe", "lobes", 1, (130, 190, 240)),
    OutputSegment("Left lower lobe", "lobes", 2, (50, 120, 180)),
    OutputSegment("Right upper lobe", "lobes", 3, (160, 220, 150)),
    OutputSegment("Right middle lobe", "lobes", 4, (240, 170, 110)),
    OutputSegment("Right lower lobe", "lobes", 5, (50, 150, 100)),
)
