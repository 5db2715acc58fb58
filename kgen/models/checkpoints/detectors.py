"""Read an object detector's config, and match phrases to its labels, without importing torch."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kgen.core.types import normalize_name
from kgen.errors import InputError
from kgen.models.checkpoints.configs import Config

_OPEN_VOCABULARY_TYPES = "grounding-dino", "mm-grounding-dino"
_UNSUPPORTED_TYPES = "owlvit", "owlv2", "omdet-turbo"
# COCO numbers 90 classes, but its training data has no instance of these.
_UNTRAINED_COCO_LABELS = {
    12: "street sign", 26: "hat", 29: "shoe", 30: "eye glasses", 45: "plate", 66: "mirror",
    68: "window", 69: "desk", 71: "door", 83: "blender",
}  # fmt: skip
_IRREGULAR_PLURALS = {"people": "person", "mice": "mouse", "knives": "knife"}
_DETERMINERS = re.compile(r"^((the|an?|all|both|each|every|of) )+")


def is_open_vocabulary(config: Config) -> bool:
    return config.get("model_type") in _OPEN_VOCABULARY_TYPES


def check_detector_config(config: Config, name: object) -> None:
    architectures = config.get("architectures") or ()
    if config.get("model_type") in _UNSUPPORTED_TYPES or not any(
        str(architecture).endswith("ForObjectDetection") for architecture in architectures
    ):
        raise InputError(
            f"{name} is not a supported detector; give a Grounding DINO model, or a transformers "
            "object detector with fixed labels, such as detr"
        )


def _get_labels(config: Config) -> dict[int, str]:
    labels = {int(index): str(label) for index, label in config.get("id2label", {}).items()}
    if _UNTRAINED_COCO_LABELS.items() <= labels.items():
        labels = {index: labels[index] for index in labels.keys() - _UNTRAINED_COCO_LABELS.keys()}
    return {index: label for index, label in labels.items() if label != "N/A"}


def _match_noun(noun: str, labels: Mapping[int, str]) -> list[int]:
    """Return the indices of the labels that equal `noun`, apart from determiners and plurals."""
    noun = _DETERMINERS.sub("", noun)
    forms = noun, noun.removesuffix("s"), noun.removesuffix("es"), re.sub("ies$", "y", noun)
    names = set(map(normalize_name, (*forms, _IRREGULAR_PLURALS.get(noun, noun))))
    return [index for index, label in labels.items() if normalize_name(label) in names]


def match_labels(phrases: Sequence[str], config: Config, name: str | Path) -> list[int]:
    """Return the class indices that `phrases` name, or raise InputError with the known labels."""
    labels, indices = _get_labels(config), set[int]()
    for phrase in phrases:
        nouns = [phrase] if _match_noun(phrase, labels) else re.split(r"\band ", phrase)
        for noun in filter(None, map(str.strip, nouns)):
            if not (matched_indices := _match_noun(noun, labels)):
                raise InputError(
                    f"the detector {name} has no label {noun!r}; omit --detector to use any "
                    f"words, or choose from {', '.join(sorted(set(labels.values())))}"
                )
            indices.update(matched_indices)
    return sorted(indices)
