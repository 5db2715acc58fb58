"""Resolve a job's prompts to the text encoder's input, and extract LoRA and embedding tags."""

from kgen.core.types import PromptPair
from kgen.errors import InputError, error_location
from kgen.recipes.animation import AnimationJob
from kgen.recipes.jobs import Job, PromptJob
from kgen.recipes.loras import Lora, extract_lora_tags
from kgen.recipes.prompts.embeddings import EmbeddingTag, escape_embedding_tags, find_embedding_tags
from kgen.recipes.prompts.emphasis import escape_emphasis, escape_trailing_weights, parse_emphasis
from kgen.recipes.prompts.safety import check_prompt
from kgen.recipes.prompts.styles import load_styles
from kgen.recipes.prompts.wildcard_expansion import expand_job_wildcards
from kgen.recipes.prompts.wildcards import escape_wildcards, unescape_wildcards

type PromptTags = tuple[Lora | EmbeddingTag, ...]


def escape_newer_syntax(text: str) -> str:
    """Escape wildcards and trailing weights in a prompt from a tool that lacks them.

    Bracket weights, BREAK and LoRA tags remain active.
    """
    return escape_wildcards(escape_trailing_weights(text))


def _escape_literal(text: str) -> str:
    return escape_embedding_tags(escape_emphasis(text))


def _collect_embedding_tags(*prompt_pairs: PromptPair) -> PromptTags:
    return find_embedding_tags(*(text for prompts in prompt_pairs for text in prompts if text))


def _resolve_prompt_pair(
    prompts: PromptPair, style: str | None, literal: bool, safe: bool
) -> tuple[PromptPair, tuple[Lora, ...]]:
    if literal:
        prompts = PromptPair(
            _escape_literal(prompts.prompt),
            _escape_literal(prompts.negative) if prompts.negative else prompts.negative,
        )
    prompt, negative = load_styles()[style].apply(prompts) if style else prompts
    if safe:
        check_prompt(prompt)
    prompt, loras = (prompt, ()) if literal else extract_lora_tags(prompt)
    if negative and not literal and extract_lora_tags(negative)[1]:
        raise InputError(
            "a LoRA tag does nothing in a negative prompt; put it in the prompt, weighted below 0"
        )
    for text in filter(None, (prompt, negative)):
        parse_emphasis(text)
    return PromptPair(
        unescape_wildcards(prompt), unescape_wildcards(negative) if negative else negative
    ), loras


def resolve_prompts(job: Job, safe: bool = False) -> tuple[list[PromptPair], PromptTags]:
    """Return the styled prompt pair of an image or of each scene, and their tags."""
    job = expand_job_wildcards(job)
    if isinstance(job, PromptJob):
        # An img2img job may have no prompt until planning reads it from the image.
        prompts, loras = _resolve_prompt_pair(
            PromptPair(job.prompt or "", job.negative),
            job.style,
            literal=bool(job.literal),
            safe=safe,
        )
        return [prompts], (*loras, *_collect_embedding_tags(prompts))
    if not isinstance(job, AnimationJob):
        return [], ()
    resolved_prompts = []
    for index, scene in enumerate(job.resolve_scenes()):
        with error_location("scenes", index):
            raw_prompts = PromptPair(scene.prompt or "", scene.negative)
            resolved_prompts.append(
                _resolve_prompt_pair(raw_prompts, scene.style, literal=bool(job.literal), safe=safe)
            )
    # Each shot of a storyboard is resolved again, with its own tags.
    if not job.is_storyboard and len({loras for _, loras in resolved_prompts}) > 1:
        raise InputError(
            "the scenes have different LoRA tags, but a video has one set; name them in `lora:`"
        )
    scene_prompts = [prompts for prompts, _ in resolved_prompts]
    return scene_prompts, (*resolved_prompts[0][1], *_collect_embedding_tags(*scene_prompts))
