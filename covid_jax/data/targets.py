"""Segmentation targets. Losses, thresholds, metrics and reports all iterate over them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

UNKNOWN = 255  # the ignore index: pixels with this label are excluded from losses and metrics
LOSS_SETTINGS = {"cross_entropy", "dice", "l1", "weight_map", "even_dice"}  # keys of `loss` that are not targets


@dataclass(frozen=True)
class Target:
    """One label map: 0 is the background, and `classes` count from 1. Each class is an output channel."""

    name: str
    classes: tuple[str, ...]
    parent: str | None = None  # the target whose mask contains this one's

    @property
    def partitions_parent(self) -> bool:
        """True if the classes divide the parent's mask among them, as lesion kinds divide the lesion."""
        return len(self.classes) > 1 and self.parent is not None


LESION = Target("lesion", ("lesion",), parent="lung")
LUNG = Target("lung", ("lung",))
KINDS = Target("kinds", ("ground_glass", "consolidation"), parent="lesion")
# Disjoint from the lungs and the lesion. It is ordered like a custom target, which it was in older models.
EFFUSION = Target("effusion", ("effusion",))
BUILT_IN_TARGETS = {target.name: target for target in (LESION, LUNG, KINDS)}


def get_targets(config: Mapping[str, Any]) -> list[Target]:
    """Returns the targets in output order: the lesion, then each one with a weight under `config["loss"]`.

    A custom target is named after its manifest column, and has one class unless `config["classes"]` lists several.
    """
    names = {"lesion"} | {name for name, weight in config["loss"].items() if weight is not None} - LOSS_SETTINGS
    classes = config.get("classes", {})
    custom = [Target(name, tuple(classes.get(name, [name]))) for name in sorted(names - BUILT_IN_TARGETS.keys())]
    return [target for target in BUILT_IN_TARGETS.values() if target.name in names] + custom


def get_channel_names(targets: Sequence[Target]) -> list[str]:
    """Returns the class name of each output channel."""
    return [name for target in targets for name in target.classes]
