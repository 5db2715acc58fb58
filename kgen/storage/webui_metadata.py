"""The `parameters` text of AUTOMATIC1111's web UI, which galleries and other tools read.

It cannot represent every job, so kgen reads it only if its own metadata is missing.
"""

import json
import re
from pathlib import Path
from typing import Any

from kgen.core.types import Size
from kgen.models.checkpoints.digests import hash_file, hash_safetensors_data
from kgen.recipes.importers.sampler_aliases import WEBUI_SAMPLERS
from kgen.recipes.loras import extract_lora_tags, parse_lora
from kgen.tasks.base import ExecutionPlan


def _escape_section_labels(prompt: str) -> str:
    """Break the labels that parsers treat as the start of a section, wherever they occur."""
    return re.sub(r"(Negative prompt|^\s*Steps):", r"\1 :", prompt, flags=re.MULTILINE)


def _quote_value(value: str) -> str:
    return json.dumps(value) if re.search(r"[,:\n]", value) else value


def compute_model_hashes(plan: ExecutionPlan[Any]) -> dict[str, str]:
    """Return the hashes by which galleries identify a single-file model and LoRAs."""
    hashes, requirement = {}, plan.models.get("model")
    if (
        requirement
        and isinstance(file := requirement.model.source.location, Path)
        and file.is_file()
    ):
        hashes["Model hash"] = hash_file(file)[:10]
    if requirement and requirement.loras:
        hashes["Lora hashes"] = ", ".join(
            f"{re.sub('[:,]', '', file.stem)}: {hash_safetensors_data(file)[:12]}"
            for file in dict.fromkeys(Path(lora.file) for lora in requirement.loras)
        )
    return hashes


def format_parameters(metadata: dict[str, Any], size: Size, hashes: dict[str, str]) -> str:
    job, prompts = metadata["job"], metadata["read"][0]
    sampler, schedule_type = WEBUI_SAMPLERS.get(job["sampler"], (None, None))
    settings = {
        "Steps": job["steps"],
        "Sampler": sampler,
        "Schedule type": schedule_type,
        "CFG scale": f"{job['guidance']:g}",
        "Seed": job["seed"],
        "Size": job["size"] if "hires" in job else size,
        "Model hash": hashes.get("Model hash"),
        "Model": job["model"].removeprefix("./"),
        "Denoising strength": job.get("strength", job.get("hires_strength")),
        "Hires upscale": job.get("hires"),
        "Refiner": job.get("refiner"),
        "Refiner switch at": job.get("refiner_from"),
        "Clip skip": job.get("clip_skip"),
        "RNG": "CPU",
        "Lora hashes": hashes.get("Lora hashes"),
        "Version": f"kgen-{metadata['kgen']}",
    }
    pairs = (
        f"{key}: {_quote_value(str(value))}" for key, value in settings.items() if value is not None
    )
    negative = (
        [f"Negative prompt: {_escape_section_labels(prompts['negative'])}"]
        if prompts["negative"]
        else []
    )
    tagged_loras = () if job.get("literal") else extract_lora_tags(job["prompt"])[1]
    loras = [*map(parse_lora, job.get("lora", ())), *tagged_loras]
    tags = [
        f"<lora:{lora._replace(file=lora.file.removesuffix('.safetensors'))}>" for lora in loras
    ]
    return "\n".join(
        [_escape_section_labels(" ".join([prompts["prompt"], *tags])), *negative, ", ".join(pairs)]
    )
