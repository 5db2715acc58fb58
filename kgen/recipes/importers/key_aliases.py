"""Normalization of job keys: aliases from other tools and misspelling detection."""

import re
from collections.abc import Collection
from functools import lru_cache

ID_KEY = "id"
UNUSED_KEY = "unused"  # the row key that stores unrecognized columns
KEY_ALIASES = {
    alias: name
    for name, aliases in {
        "prompt": "prompts positive positive_prompt",
        "negative": "negative_prompt negative_prompts neg neg_prompt",
        "guidance": "cfg cfg_scale guidance_scale",
        "steps": "num_inference_steps num_steps sampling_steps",
        "sampler": "sampler_name sampling_method",
        "aspect": "aspect_ratio ar",
        "refiner": "refiner_checkpoint",
        "refiner_from": "refiner_switch_at",
    }.items()
    for alias in aliases.split()
}
REPEATABLE_KEYS = "lora", "embedding", "control", "control_image", "reference"
MAX_KEY_LENGTH = 60


@lru_cache(maxsize=1024)
def normalize_key(raw_key: str) -> str:
    """Return the job key for `raw_key`: `CFG scale` and `Guidance (1-20)` give `guidance`."""
    spaced_key = re.sub(
        r"(?<=[a-z])(?=[A-Z][a-z])", " ", raw_key[:MAX_KEY_LENGTH].partition("(")[0]
    )
    name = re.sub(r"[\W_]+", "_", spaced_key.casefold()).strip("_")
    return KEY_ALIASES.get(name, name)


def _is_within_edit_distance(max_edits: int, first: str, second: str) -> bool:
    """Return whether at most `max_edits` edits turn `first` into `second`.

    An edit is an insertion, deletion, substitution or transposition (Damerau-Levenshtein).
    """
    while first and first[:1] == second[:1]:
        first, second = first[1:], second[1:]
    if first == second or not max_edits or abs(len(first) - len(second)) > max_edits:
        return first == second
    edited_pairs = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    edited_pairs.append((first[1::-1] + first[2:], second))
    return any(_is_within_edit_distance(max_edits - 1, *pair) for pair in edited_pairs)


def find_misspelled_key(name: str, keys: Collection[str]) -> str | None:
    """Return the key that `name` is a misspelling of, or None.

    This is stricter than `format_suggestion`: `topic` does not match `crop`.
    """
    # `title` is a common column name, although it is one edit from `tile`.
    if name in keys or len(name) < 3 or name == "title":
        return None
    for spelling in (*sorted(keys), *KEY_ALIASES):
        key = KEY_ALIASES.get(spelling, spelling)
        max_edits = 2 if len(spelling) > 7 else 1
        if (
            key in keys
            and len(spelling) > 3
            and _is_within_edit_distance(max_edits, name, spelling)
        ):
            return key
    return None
