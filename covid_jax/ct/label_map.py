"""Maps a mask's label values to their meaning, from label names or from the user's `lesion_values`."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from covid_jax.ct.label_names import (
    LUNG_STRUCTURES,
    NEGATION_PATTERN,
    SIDE_BY_STRUCTURE,
    classify_name,
    is_ambiguous_lung_name,
)
from covid_jax.errors import UserError, translate_read_errors


@dataclass(frozen=True)
class LabelMap:
    """The label values of each category. `lesion` includes `ground_glass` and `consolidation`."""

    lesion: tuple[int, ...] = ()
    ground_glass: tuple[int, ...] = ()
    consolidation: tuple[int, ...] = ()
    lung: tuple[int, ...] = ()
    lung_parts: tuple[tuple[int, str], ...] = ()  # (value, key of SIDE_BY_STRUCTURE), where a side or lobe is named
    effusion: tuple[int, ...] = ()
    other: tuple[int, ...] = ()  # known to be none of the above
    ignored: tuple[int, ...] = ()
    unrecognized: tuple[tuple[int, str], ...] = ()  # (value, name)
    is_explicit: bool = False  # `lesion` comes from the user's lesion_values

    @classmethod
    def from_names(cls, values_by_name: Iterable[tuple[str, Sequence[int]]]) -> Self:
        """Classifies (name, values) pairs. A value may have several names, as with nnU-Net's regions."""
        labels = [(value, name, classify_name(name)) for name, values in values_by_name for value in values if value]

        def select_values(*categories: str) -> set[int]:
            return {value for value, _, category in labels if category in categories}

        ground_glass, consolidation = select_values("ground_glass"), select_values("consolidation")
        recognized = {value for value, _, category in labels if category}
        return cls(
            lesion=_sort_unique(select_values("lesion") | ground_glass | consolidation),
            ground_glass=_sort_unique(ground_glass - consolidation),
            consolidation=_sort_unique(consolidation - ground_glass),
            lung=_sort_unique(select_values(*LUNG_STRUCTURES)),
            lung_parts=tuple(sorted({(value, part) for value, _, part in labels if part in SIDE_BY_STRUCTURE})),
            effusion=_sort_unique(select_values("effusion")),
            other=_sort_unique(select_values("other")),
            ignored=_sort_unique(select_values("ignored")),
            unrecognized=tuple(sorted((value, name) for value, name, _ in labels if value not in recognized)),
        )

    @classmethod
    def parse(cls, lesion_values: str | Sequence[int] | None) -> Self:
        """Parses `lesion_values`, such as "1,2", "1-40" or "ground_glass=1,consolidation=2"."""
        values: dict[str, list[int]] = {"lesion": [], "ground_glass": [], "consolidation": []}
        text = lesion_values if isinstance(lesion_values, str) else ",".join(map(str, lesion_values or ()))
        for part in filter(None, text.strip("[]() ").replace(" ", "").split(",")):
            match = re.fullmatch(r"(?:(ground_glass|consolidation)=)?([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
            if not match or not 0 < int(match[2]) <= int(match[3] or match[2]) < 2**16:
                raise UserError(
                    f"lesion_values is '{lesion_values}'. Expected the masks' lesion labels, such as 1,2 or 1-40, "
                    "or with their kinds: ground_glass=1,consolidation=2."
                )
            for category in {"lesion", match[1] or "lesion"}:
                values[category] += range(int(match[2]), int(match[3] or match[2]) + 1)
        lesion, ground_glass, consolidation = map(_sort_unique, values.values())
        return cls(lesion, ground_glass, consolidation, is_explicit=bool(lesion))

    def apply_override(self, override: "LabelMap") -> Self:
        """Returns this map with the lesion values of `override`, if those are explicit. Other categories are kept."""
        if not override.is_explicit:
            return self
        kinds = override if override.ground_glass or override.consolidation else self
        return replace(
            self,
            lesion=override.lesion,
            ground_glass=tuple(value for value in kinds.ground_glass if value in override.lesion),
            consolidation=tuple(value for value in kinds.consolidation if value in override.lesion),
            effusion=tuple(value for value in self.effusion if value not in override.lesion),
            ignored=tuple(value for value in self.ignored if value not in override.lesion),
            is_explicit=True,
        )

    def convert_values(self, convert: Callable[[Sequence[int]], Sequence[int]]) -> Self:
        """Returns this map in another numbering. `convert` maps values to those that correspond to them."""
        return replace(
            self,
            lesion=tuple(convert(self.lesion)),
            ground_glass=tuple(convert(self.ground_glass)),
            consolidation=tuple(convert(self.consolidation)),
            lung=tuple(convert(self.lung)),
            lung_parts=tuple((new, part) for value, part in self.lung_parts for new in convert([value])),
            effusion=tuple(convert(self.effusion)),
            other=tuple(convert(self.other)),
            ignored=tuple(convert(self.ignored)),
            unrecognized=tuple((new, name) for value, name in self.unrecognized for new in convert([value])),
        )

    def describe_label(self, value: int) -> str:
        """Returns how the label `value` is interpreted, as text for the user to verify."""
        if value not in self.lesion:
            return "ignored" if value in self.ignored else "not lesion"
        if self.has_kinds and value in self.ground_glass + self.consolidation:
            return "lesion (consolidation)" if value in self.consolidation else "lesion (ground glass)"
        return "lesion"

    @property
    def recognized(self) -> set[int]:
        """The values whose meaning is known."""
        return {*self.lesion, *self.lung, *self.effusion, *self.other, *self.ignored}

    @property
    def has_one_label(self) -> bool:
        """True if there is at most one label and its name does not rule out a lesion. It is then the lesion."""
        is_excluded = any(
            NEGATION_PATTERN.search(name) or is_ambiguous_lung_name(name) for _, name in self.unrecognized
        )
        has_others = self.lung or self.effusion or self.other
        return len(self.lesion) + len(self.unrecognized) <= 1 and not (has_others or is_excluded)

    @property
    def has_kinds(self) -> bool:
        """True if kinds can be learned: both are labelled, or every lesion label is of the same kind."""
        kind_values = self.ground_glass + self.consolidation
        return bool(self.ground_glass and self.consolidation) or 0 < len(kind_values) == len(self.lesion)


def read_dataset_json(path: Path) -> LabelMap:
    """Returns the label map in the dataset.json `path` of nnU-Net or the Decathlon. It is empty if there is none."""
    if not path.is_file():
        return LabelMap()
    with translate_read_errors(path, TypeError):
        if not isinstance(description := json.loads(path.read_bytes()), dict):
            return LabelMap()
        channels = description.get("channel_names") or description.get("modality")
        if isinstance(channels, dict) and len(channels) > 1:
            raise UserError(f"{path} lists {len(channels)} channels. Keep only the CT channel.")
        if not isinstance(labels := description.get("labels"), dict):
            return LabelMap()
        # nnU-Net maps a name to a value or to a region's values, and the Decathlon maps a value to a name.
        pairs = [pair[::-1] if pair[0].isdigit() and isinstance(pair[1], str) else pair for pair in labels.items()]
        return LabelMap.from_names((name, [*map(int, np.ravel(values))]) for name, values in pairs)


def _sort_unique(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(values)))
