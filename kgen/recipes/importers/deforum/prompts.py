"""Conversion of Deforum's keyframed prompts."""

import itertools
import json
import re
from contextlib import suppress

import numpy as np

from kgen.core.types import PromptPair
from kgen.errors import InputError
from kgen.recipes.importers.deforum.curves import parse_curve, parse_frame_number
from kgen.recipes.importers.deforum.settings import DeforumSettings
from kgen.recipes.prompts.emphasis import escape_emphasis, parse_emphasis
from kgen.recipes.prompts.resolution import escape_newer_syntax


def _convert_prompt(text: str, settings: DeforumSettings, start: int, end: int) -> str:
    def replace_with_mean(match: re.Match[str]) -> str:
        settings.report_unsupported(
            "maths in prompts", "each sum is replaced by its mean over the scene"
        )
        return (
            f"{np.mean(parse_curve(f'0:({match[1]})', settings.frame_count).values[start:end]):.2f}"
        )

    def remove_tag(match: re.Match[str]) -> str:
        settings.report_unsupported(
            match[0], "name the LoRA's file under `lora:`, where it applies to the whole video"
        )
        return ""

    text = re.sub(r"<\w+:[^<>]*>", remove_tag, re.sub(r"`([^`]*)`", replace_with_mean, text))
    try:
        parse_emphasis(text)
    except InputError:
        settings.report_unsupported(
            "prompt scheduling", "that prompt's brackets are kept as plain text"
        )
        text = escape_emphasis(text)
    return " ".join(escape_newer_syntax(text).split())


def _join_prompts(*parts: str) -> str:
    return ", ".join(filter(None, (part.strip(" ,") for part in parts)))


def _read_keyframed_prompts(settings: DeforumSettings, *names: str) -> dict[int, str]:
    """Return the prompts under `names` by start frame, with the first moved to frame 0.

    The Deforum notebook may store a list of prompts for one frame.
    """
    raw_prompts = settings.get_value(*names, default="")
    if isinstance(raw_prompts, str) and raw_prompts.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            raw_prompts = json.loads(raw_prompts, strict=False)
    texts = {}
    for key, text in (
        raw_prompts if isinstance(raw_prompts, dict) and raw_prompts else {"0": raw_prompts}
    ).items():
        parts = text if isinstance(text, list) else [text]
        if not all(isinstance(part, str | int | float) for part in parts):
            raise InputError(f"{settings.path}: prompts should map frame numbers to text")
        try:
            texts[parse_frame_number(key, settings.frame_count)] = _join_prompts(*map(str, parts))
        except InputError:
            raise InputError(f"{settings.path}: prompts: {key!r} is no frame number") from None
    (_, first_text), *later_texts = sorted(texts.items())
    reachable = {0: first_text} | {
        frame: text for frame, text in later_texts if 0 < frame < settings.frame_count
    }
    if len(reachable) < len(texts):
        settings.report_unsupported("prompts past max_frames", "Deforum never reaches them either")
    return reachable


def read_prompts(settings: DeforumSettings) -> dict[int, PromptPair]:
    """Return the prompt pairs by start frame, beginning at frame 0."""
    positive_by_frame = _read_keyframed_prompts(
        settings, "animation_prompts", "prompts", "cond_prompts"
    )
    # The notebook stores negative prompts separately, with independent keyframes.
    negative_by_frame = _read_keyframed_prompts(settings, "uncond_prompts", "neg_prompts")
    starts = sorted(positive_by_frame.keys() | negative_by_frame.keys())
    # `positive_prompts` in a run's saved settings is ignored: the prompts already include it.
    global_positive, global_negative = (
        str(settings.get_value(f"animation_prompts_{side}", default=""))
        for side in ("positive", "negative")
    )

    prompts = {}
    text = separate_negative = ""
    for start, end in itertools.pairwise([*starts, settings.frame_count]):
        text = positive_by_frame.get(start, text)
        separate_negative = negative_by_frame.get(start, separate_negative)
        positive, _, inline_negative = text.partition("--neg")
        raw_parts = global_positive, positive, inline_negative, separate_negative, global_negative
        parts = [_convert_prompt(part, settings, start=start, end=end) for part in raw_parts]
        prompts[start] = PromptPair(_join_prompts(*parts[:2]), _join_prompts(*parts[2:]) or None)
    if not all(prompt_pair.prompt for prompt_pair in prompts.values()):
        settings.warnings.append("a prompt is empty; write one before rendering")
    return prompts
