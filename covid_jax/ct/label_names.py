"""Classifies a segment's name as one of the structures that the program distinguishes."""

import re

from covid_jax.ct.scan import LEFT, RIGHT

LOBE_LABELS = {"left_upper": 1, "left_lower": 2, "right_upper": 3, "right_middle": 4, "right_lower": 5}
SIDE_BY_STRUCTURE = {name: LEFT if "left" in name else RIGHT for name in ("left_lung", "right_lung", *LOBE_LABELS)}
LUNG_STRUCTURES = {"lung", *SIDE_BY_STRUCTURE}

SYNONYMS = {
    **{"l": "left", "lt": "left", "r": "right", "rt": "right", "superior": "upper", "inferior": "lower"},
    **{"lul": "left upper lobe", "lll": "left lower lobe", "lingula": "left upper lobe", "mid": "middle"},
    **{"rul": "right upper lobe", "rml": "right middle lobe", "rll": "right lower lobe", "vertebrae": "vertebra"},
    **{"groundglass": "ggo", "consolidated": "consolidation", "ignored": "ignore", "opacities": "opacity"},
}
LESION_WORDS = {
    *("lesion", "infection", "infected", "covid", "opacity", "opacification", "pneumonia", "infiltrate"),
    *("infiltration", "ggo", "consolidation"),
}
LUNG_WORDS = {"lung", "lobe", "parenchyma"}
EFFUSION_WORDS = {"effusion", "fluid", "pleural"}
OTHER_WORDS = {  # covers every class of TotalSegmentator's default task
    *("background", "body", "skin", "external", "heart", "trachea", "airway", "bronchus", "bronchi", "bronchia"),
    *("vessel", "artery", "arteries", "vein", "vena", "aorta", "trunk", "atrial", "atrium", "ventricle", "myocardium"),
    *("pleural", "pleura", "fissure", "pericardial", "pericardium", "mediastinum", "diaphragm", "esophagus", "liver"),
    *("spleen", "kidney", "gallbladder", "stomach", "pancreas", "gland", "thyroid", "bowel", "intestine", "duodenum"),
    *("colon", "bladder", "prostate", "bone", "sacrum", "vertebra", "spine", "spinal", "humerus", "scapula", "femur"),
    *("clavicula", "clavicle", "hip", "rib", "sternum", "cartilage", "skull", "brain", "face", "muscle", "gluteus"),
    *("autochthon", "iliopsoas"),
}
FINDING_WORDS = {"nodule", "tumor", "tumour", "cancer", "mass"}  # never lung, but a lesion only if the user says so
HEALTHY_WORDS = {"healthy", "normal", "aerated"}
STOP_WORDS = {
    *("left", "right", "upper", "middle", "lower", "both", "bilateral", "whole", "entire", "total", "all", "pulmonary"),
    *("region", "area", "mask", "label", "seg", "segment", "segmentation", "structure", "tissue", "of", "the", "and"),
    "or",
}
VOCABULARY = {*SYNONYMS, *LESION_WORDS, *LUNG_WORDS, *EFFUSION_WORDS, *OTHER_WORDS, *STOP_WORDS, *FINDING_WORDS}
LUNG_PATTERN = re.compile(r"lung|(?<!g)lobe", re.IGNORECASE)
CONJUNCTION_PATTERN = re.compile(r"(?<![a-z])(and|or)(?![a-z])|[+&/]", re.IGNORECASE)
NEGATION_PATTERN = re.compile(r"(?<![a-z])(non|un|without|healthy|normal|not?(?![a-z]))", re.IGNORECASE)


def classify_name(name: str) -> str | None:
    """Returns the structure that the segment `name` denotes, or None if the name is not understood.

    The structures are LUNG_STRUCTURES, lesion, ground_glass, consolidation, effusion, ignored and other. Except for
    the last, every word must be known, so that "non-infected lung" is neither lesion nor lung.
    """
    all_words = _split_words(name)
    words = all_words - STOP_WORDS
    if words == {"ignore"}:
        return "ignored"
    if words & LUNG_WORDS and words - LUNG_WORDS and CONJUNCTION_PATTERN.search(name):  # "lung and infection"
        return None
    if words & LESION_WORDS:
        if not words <= LESION_WORDS | LUNG_WORDS:
            return None
        is_ggo, is_consolidation = "ggo" in words, "consolidation" in words
        return "lesion" if is_ggo == is_consolidation else "ground_glass" if is_ggo else "consolidation"
    if words & LUNG_WORDS and words <= LUNG_WORDS | HEALTHY_WORDS:
        return _classify_lung_part(all_words)
    if words - LUNG_WORDS <= EFFUSION_WORDS and ("effusion" in words or words >= {"pleural", "fluid"}):
        return "effusion"
    is_other = words & OTHER_WORDS and (words <= OTHER_WORDS | LUNG_WORDS or not LUNG_PATTERN.search(name))
    return "other" if is_other else None


def is_ambiguous_lung_name(name: str) -> bool:
    """Returns True if `name` mentions a lung or a lobe and is not understood. "Lung nodule" is known as no lung."""
    return bool(LUNG_PATTERN.search(name)) and classify_name(name) is None and not _is_finding(name)


def resolve_coded_name(name: str, code_meaning: str) -> str:
    """Returns `name`, or a name from the segment's terminology code where `name` leaves the structure or side open."""
    structure, combined = classify_name(name), f"{name} ({code_meaning})"
    if code_meaning and structure in (None, "lung") and not _is_finding(name):
        if classify_name(combined) in LUNG_STRUCTURES:
            return combined
        if structure is None and classify_name(code_meaning) and not is_ambiguous_lung_name(name):
            return code_meaning
    return name


def _is_finding(name: str) -> bool:
    words = _split_words(name) - STOP_WORDS - LUNG_WORDS
    return bool(words) and words <= FINDING_WORDS


def _split_words(name: str) -> set[str]:
    """Returns the words of `name` in lower case and singular, with SYNONYMS replaced. Digits separate words."""
    text = re.sub(r"ground[\W_]*glass", "groundglass", re.sub(r"([a-z])([A-Z][a-z]|[LR]$)", r"\1 \2", name).casefold())
    text = re.sub(
        r"(left|right|upper|middle|lower|lungs?|lobes?)(?=left|right|upper|middle|lower|lung|lobe)", r"\1 ", text
    )
    words = (word if word in VOCABULARY else word.removesuffix("s") or word for word in re.findall(r"[^\W\d_]+", text))
    return {part for word in words for part in SYNONYMS.get(word, word).split()}


def _classify_lung_part(words: set[str]) -> str | None:
    """Returns the most specific of LUNG_STRUCTURES that `words` determine, or None for a left middle lobe."""
    sides, levels = words & {"left", "right"}, words & {"upper", "middle", "lower"}
    if levels == {"middle"} and "lobe" in words:
        return None if "left" in sides else "right_middle"
    if len(sides) != 1:
        return "lung"
    return f"{sides.pop()}_{levels.pop() if len(levels) == 1 and 'lobe' in words else 'lung'}"
