"""Decides which of Wan 2.2's two transformers a LoRA is for.

The experts have the same architecture, so usually only the file name distinguishes their LoRAs.
"""

import re
from pathlib import Path

from kgen.models.checkpoints.lora_keys import LoraLayer
from kgen.models.checkpoints.loras import read_keys
from kgen.recipes.loras import Lora

HIGH_NOISE, LOW_NOISE = EXPERTS = "transformer", "transformer_2"

_SYNONYMS = {"高噪": "_high_noise_", "低噪": "_low_noise_"}
# A boundary is a lowercase-to-uppercase transition, an acronym's end, or either end of a number.
_WORD_BOUNDARY = re.compile(
    r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[A-Za-z])(?=\d)|(?<=\d)(?=[A-Za-z])"
)
# After these, "high" or "low" describes the subject of the LoRA.
_SUBJECT_WORDS = (
    "angles?|budget|contrast|cut|def|definition|details?|end|fantasy|fashion|fi|five|fps|gravity|"
    r"heels?|jump|key|kick|light(?!\+x)|poly|quality|res|resolution|rider|rise|school|speed|tech|"
    "tide|voltage|waist|way"
)
# These match `_normalize_name`'s output, and are in order of precedence.
_NOISE_MARKER = r"(?:\b(high|low)[ +]?|(high|(?<![bfglps])low))noise"
_MARKERS = (
    _NOISE_MARKER,
    r"\b([hl])n\b",
    rf"\b(high|low)\b(?![ +](?:{_SUBJECT_WORDS})\b)"
    r"(?!\+(?!(?:[eitv]|ep|epoch|lo\+?ra|model|rank|wan|light)\b)[a-z])",  # Not "HighCastle".
    rf"(?<= )(hi|lo|h|l)(?= |$)(?! (?:{_SUBJECT_WORDS})\b)",
)
_BOTH_MARKER = r"\b(high[ +]?(noise[ +])?(and[ +])?low|low[ +]?(noise[ +])?(and[ +])?high)\b"


def _normalize_name(name: str) -> str:
    """Return lower-case words, joined by a space for a separator and by `+` for none."""
    for synonym, replacement in _SYNONYMS.items():
        name = name.replace(synonym, replacement)
    return _WORD_BOUNDARY.sub("+", re.sub(r"[^A-Za-z0-9]+", " ", name)).lower()


def _find_marked_expert(name: str, patterns: tuple[str, ...]) -> str | None:
    for pattern in patterns:
        if markers := [match[match.lastindex or 0] for match in re.finditer(pattern, name)]:
            return HIGH_NOISE if markers[-1].startswith("h") else LOW_NOISE
    return None


def find_named_expert(path: Path) -> str | None:
    """Return the expert that the file's name gives, or else its directory's name."""
    stem = _normalize_name(path.stem)
    if re.search(_BOTH_MARKER, stem) and not re.search(rf"low[ +](?:{_SUBJECT_WORDS})\b", stem):
        return None
    directory = _normalize_name(path.parent.name)
    return _find_marked_expert(stem, _MARKERS) or _find_marked_expert(
        directory, (_NOISE_MARKER, "^(high|low)$")
    )


def select_expert_layers(layers: list[LoraLayer], component: str) -> list[LoraLayer]:
    """In a file with `transformer_2.` keys, the other denoiser keys are for the first expert."""
    if not any(layer.expert for layer in layers):
        return layers
    return [layer for layer in layers if (layer.expert == 2) == (component == LOW_NOISE)]


def choose_experts(lora: Lora) -> tuple[str, ...]:
    """Return the components that get `lora`, in a model with two experts."""
    layers = [
        layer for layer in read_keys(lora).layers if not layer.component.startswith("text_encoder")
    ]
    expert = None if any(layer.expert for layer in layers) else find_named_expert(Path(lora.file))
    if expert and layers:
        return (expert,)
    return tuple(component for component in EXPERTS if select_expert_layers(layers, component))


def describe_experts(lora: Lora) -> str:
    """Return the note that says which experts get `lora`."""
    name, experts = Path(lora.file).name, choose_experts(lora)
    if not experts:
        return f"{name} is applied to neither expert, since it changes only the text encoder"
    if experts != EXPERTS:
        level = "high" if experts == (HIGH_NOISE,) else "low"
        return f"{name} is applied to the {level}-noise expert"
    if any(layer.expert for layer in read_keys(lora).layers):
        return f"{name} is applied to both experts, and has separate keys for each"
    return f"{name} is applied to both experts; for one, put high_noise or low_noise in its name"
