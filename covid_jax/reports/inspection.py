"""The report of `inspect`: a data set's statistics, and a preprocessed slice of every patient."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from covid_jax.data.inspection import Inspection, select_key_slices
from covid_jax.data.targets import BUILT_IN_TARGETS, EFFUSION, LESION, LUNG
from covid_jax.errors import format_list
from covid_jax.reports.rendering import render_template
from covid_jax.reports.slice_views import SliceView, create_slice_view

MIN_GALLERY_SIZE = 24  # with fewer patients than this, further slices fill the gallery
SPLITS = ("train", "val", "test")


class GalleryItem(NamedTuple):
    patient: str
    split: str
    caption: str
    is_outside_lungs: bool
    view: SliceView


def summarise_inspection(inspection: Inspection) -> dict[str, Any]:
    """Returns the statistics, notes and errors ("faults") that `covid_jax.inspect` returns."""
    cases, metadata = inspection.dataset.cases, inspection.dataset.metadata
    lesion_pixels = [entry.lesion_pixels for entry in metadata]
    cropped_pixels = sum(entry.cropped_lesion_pixels for entry in metadata)
    assignments = sorted(set(zip((case.patient for case in cases), inspection.splits.tolist(), strict=True)))
    return {
        "patients": len({case.patient for case in cases}),
        "slices": len(cases),
        "slices_with_lesions": sum(count > 0 for count in lesion_pixels),
        "slices_with_lung_masks": sum(LUNG.name in case.masks for case in cases),
        "patients_with_masks": _count_patients_with_masks(inspection),
        "lesion_lost_to_crop_percent": 100 * (cropped_pixels / max(sum(lesion_pixels), 1)),
        "labels": dict(Counter(case.label for case in cases if case.label)),
        "sources": dict(Counter(case.source for case in cases)),
        "splits": {name: [patient for patient, split in assignments if split == name] for name in SPLITS},
        "mask_values": inspection.mask_values,
        "outside_lungs": [case.name for case in inspection.outside_lungs],
        "notes": inspection.notes,
        "faults": inspection.errors,
    }


def format_statistics(inspection: Inspection) -> list[str]:
    """Returns the data set's statistics as sentences, for the log and the report."""

    def format_counts(counts: Mapping[str, int]) -> str:
        return format_list(f"{name} {count}" for name, count in counts.items() if count)

    stats = summarise_inspection(inspection)
    if not stats["slices"]:
        return ["No image could be read."]
    sources = format_counts(stats["sources"])
    lines = [f"{stats['patients']} patients and {stats['slices']} slices. Slices by source: {sources}."]
    if inspection.has_masks:
        mask_counts = (f"{name.replace('_', ' ')} {count}" for name, count in stats["patients_with_masks"].items())
        lines += [
            f"Patients with each kind of mask: {', '.join(mask_counts)}.",
            f"{stats['slices_with_lesions']} slices have a lesion, and {stats['slices_with_lung_masks']} a lung mask.",
            f"The crop loses {stats['lesion_lost_to_crop_percent']:.3f}% of the lesion pixels.",
        ]
    if stats["labels"]:
        lines.append(f"Slices by label: {format_counts(stats['labels'])}.")
    split_sizes = format_counts({name: len(patients) for name, patients in stats["splits"].items()})
    lines.append(f"Patients by split: {split_sizes or 'none can be assigned until the errors are fixed'}.")
    return lines if inspection.errors else [*lines, "No errors were found."]


def render_inspection_report(source: str, inspection: Inspection) -> str:
    context = {"lines": format_statistics(inspection) + inspection.mask_values, "gallery": _build_gallery(inspection)}
    return render_template("inspection.html", source=source, inspection=inspection, **context)


def _count_patients_with_masks(inspection: Inspection) -> dict[str, int]:
    """Returns, for each built-in class, the number of patients with a slice that is annotated for it."""
    slices = list(zip(inspection.dataset.cases, inspection.dataset.classes, strict=False))
    names = (name for target in BUILT_IN_TARGETS.values() for name in target.classes)
    counts = {name: len({case.patient for case, classes in slices if name in classes}) for name in names}
    return counts | {EFFUSION.name: len({case.patient for case, _ in slices if EFFUSION.name in case.masks})}


def _build_gallery(inspection: Inspection) -> list[GalleryItem]:
    """Returns the slices with a misaligned mask, then each patient's key slice."""
    dataset, misaligned = inspection.dataset, set(inspection.outside_lungs.values())
    indices = dict.fromkeys([*sorted(misaligned), *select_key_slices(dataset, lambda case: case.patient)])
    if (missing_count := MIN_GALLERY_SIZE - len(indices)) > 0:
        stride = len(dataset.cases) // missing_count + 1
        indices |= dict.fromkeys(range(stride // 2, len(dataset.cases), stride))
    slice_counts, gallery = Counter(dataset.cases), []
    for index in indices:
        case, example = dataset.cases[index], dataset.read(index)
        masks = {name: example.masks[name] > 127 for name in (LUNG.name, LESION.name) if name in example.masks}
        suffix = f", slice {dataset.slice_indices[index] + 1} from the head" if slice_counts[case] > 1 else ""
        caption = case.name + suffix
        view = create_slice_view(example.image, masks, size=512 if len(indices) <= 200 else 256)
        gallery.append(GalleryItem(case.patient, inspection.splits[index], caption, index in misaligned, view))
    return gallery
