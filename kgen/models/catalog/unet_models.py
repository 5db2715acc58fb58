"""Specs of the UNet image models: SDXL, Stable Diffusion 1.5, Kandinsky 3 and mini."""

import math
from dataclasses import replace
from typing import Any

from kgen.models.catalog.samplers import SAMPLERS
from kgen.models.catalog.specs import (
    BUILT_IN_DIRECTORY,
    FamilySpec,
    LatentSpace,
    ModelSource,
    ModelSpec,
    OriginalCheckpoint,
)

STABLE_DIFFUSION = FamilySpec(
    title="Stable Diffusion 1.5",
    class_path="stable_diffusion.StableDiffusion",
    pipelines=("StableDiffusion", "LatentConsistencyModel"),
    denoisers=("unet",),
    latent_space=LatentSpace(4, 8),
    half_dtype="fp16",
    supported_keys=(
        "lora",
        "vae",
        "clip_skip",
        "spacing",
        "embedding",
        "control",
        *("reference", "reference_mode", "ip_adapter"),
    ),
)
SDXL = STABLE_DIFFUSION._replace(
    title="SDXL",
    class_path="sdxl.SDXL",
    pipelines=("StableDiffusionXL",),
    supported_keys=(
        *STABLE_DIFFUSION.supported_keys,
        *("refiner", "original_size", "crop", "target_size", "aesthetic_score"),
    ),
)
KANDINSKY = FamilySpec(
    title="Kandinsky 3",
    class_path="kandinsky3.Kandinsky",
    pipelines=("Kandinsky3",),
    denoisers=("unet",),
    latent_space=LatentSpace(4, 8),
    half_dtype="fp16",
    supported_keys=(),
)

_SDXL = ModelSpec(
    name="sdxl",
    family=SDXL,
    source=ModelSource(
        "stabilityai/stable-diffusion-xl-base-1.0", "462165984030d82259a11f4367a4eed129e94a7b"
    ),
    components=(
        "scheduler",
        "tokenizer",
        "tokenizer_2",
        "text_encoder",
        "text_encoder_2",
        "vae",
        "unet",
    ),
    size_multiple=8,
    steps=25,
    guidance=5,
    samplers=tuple(name for name in SAMPLERS if name != "flash"),
    sampler="dpmpp-2m-karras",
    img2img_sampler="euler",
    video_sampler="euler",
    controls={"depth": "union-sdxl", "edges": "union-sdxl"},
    download_size="6.9 GB",
    license="OpenRAIL++-M",
    description="Stable Diffusion XL 1.0",
)
_SDXL_INPAINT = replace(
    _SDXL,
    name="sdxl-inpaint",
    component_sources={
        "unet": ModelSource(
            "diffusers/stable-diffusion-xl-1.0-inpainting-0.1",
            "115134f363124c53c7d878647567d04daf26e41e",
        )
    },
    guidance=7.5,
    # This checkpoint shifts colors when it starts from pure noise.
    inpaint_strength=0.99,
    description="SDXL trained to fill holes; shares all but its U-Net with sdxl",
)
_SDXL_REFINER = replace(
    _SDXL,
    name="sdxl-refiner",
    components=("scheduler", "tokenizer_2", "text_encoder_2", "vae", "unet"),
    component_sources={
        "unet": ModelSource(
            "stabilityai/stable-diffusion-xl-refiner-1.0",
            "5d4cfe854c9a9a87939ff3653551c2b3c99a4356",
        )
    },
    steps=50,
    force_zeros_for_empty_prompt=False,
    controls={},
    download_size="6.1 GB",
    description="adds fine detail; shares all but its U-Net with sdxl",
)
_SDXL_LIGHTNING = replace(
    _SDXL,
    name="sdxl-lightning",
    original_checkpoint=OriginalCheckpoint(
        ModelSource("ByteDance/SDXL-Lightning"), "sdxl_lightning_4step_unet.safetensors"
    ),
    steps=4,
    guidance=1,
    sampler="euler",
    scheduler_overrides={"timestep_spacing": "trailing"},
    license="OpenRAIL++",
    description="SDXL distilled to four steps; shares all but its U-Net with sdxl",
)
_SDXL_TURBO = replace(
    _SDXL,
    name="sdxl-turbo",
    source=ModelSource("stabilityai/sdxl-turbo"),
    base_resolution=512,
    steps=4,
    guidance=1,
    sampler="euler-a",
    img2img_sampler="euler-a",
    scheduler_overrides={"timestep_spacing": "trailing"},
    license="Stability AI Community",
    description="SDXL distilled to one to four steps",
)
_SD15 = replace(
    _SDXL,
    name="sd15",
    family=STABLE_DIFFUSION,
    source=ModelSource(
        "stable-diffusion-v1-5/stable-diffusion-v1-5", "451f4fe16113bff5a5d2269ed5ad43b0592e9a14"
    ),
    components=("scheduler", "tokenizer", "text_encoder", "vae", "unet"),
    base_resolution=512,
    guidance=7.5,
    force_zeros_for_empty_prompt=False,
    controls={"depth": "depth-sd15", "edges": "edges-sd15"},
    download_size="2.1 GB",
    license="OpenRAIL-M",
    description="Stable Diffusion 1.5",
)
_KANDINSKY = ModelSpec(
    name="kandinsky3",
    family=KANDINSKY,
    source=ModelSource(
        "kandinsky-community/kandinsky-3", "bf79e6c219da8a94abb50235fdc4567eb8fb4632"
    ),
    components=("scheduler", "tokenizer", "text_encoder", "movq", "unet"),
    size_multiple=64,
    steps=25,
    guidance=4,
    # Only these samplers can clip the predicted original sample.
    samplers=("ddpm", "ddim", "dpmpp-2m", "unipc"),
    sampler="ddpm",
    img2img_sampler="ddpm",
    video_sampler="ddim",
    download_size="28.4 GB",
    license="Apache-2.0",
    description="Kandinsky 3.0",
)


def _create_original_format_spec(variant: str, **overrides: Any) -> ModelSpec:
    original_checkpoint = OriginalCheckpoint(
        ModelSource("ai-forever/Kandinsky3.1"),
        f"weights/kandinsky3_{variant}.pt",
        f"weights/flan_ul2_encoder/projection_{variant}.pt",
    )
    license_name = "see its model card"
    return replace(
        _KANDINSKY,
        original_checkpoint=original_checkpoint,
        download_size="22.3 GB + U-Net",
        license=license_name,
        **overrides,
    )


_KANDINSKY_INPAINT = _create_original_format_spec(
    "inpainting",
    name="kandinsky3-inpaint",
    steps=50,
    guidance=5,
    scheduler_overrides={
        "thresholding": True,
        "dynamic_thresholding_ratio": 0.95,
        "sample_max_value": math.inf,
        "timestep_spacing": "trailing",
    },
    description="Kandinsky 3.1 trained to fill holes",
)
_KANDINSKY_FLASH = _create_original_format_spec(
    "flash",
    name="kandinsky3-flash",
    steps=4,
    guidance=1,
    samplers=("flash",),
    sampler="flash",
    img2img_sampler="flash",
    video_sampler="flash",
    scheduler_overrides={"clip_sample": False},
    description="Kandinsky 3.1 distilled to four steps",
)
_MINI = replace(
    _SDXL,
    name="mini",
    source=ModelSource(BUILT_IN_DIRECTORY),
    base_resolution=256,
    steps=20,
    guidance=3,
    sampler="dpmpp-2m",
    depth="mini",
    controls={"depth": "depth-mini"},
    download_size="built in",
    license="MIT",
    description="tiny and offline; generates simple landscapes only",
)
_MINI_INPAINT = replace(
    _MINI,
    name="mini-inpaint",
    component_sources={"unet": ModelSource(BUILT_IN_DIRECTORY / "inpainting")},
    description="mini trained to fill holes",
)
_MINI_REFINER = replace(
    _MINI,
    name="mini-refiner",
    components=_SDXL_REFINER.components,
    component_sources={"unet": ModelSource(BUILT_IN_DIRECTORY / "refiner")},
    steps=50,
    force_zeros_for_empty_prompt=False,
    description="adds fine detail to mini's landscapes",
)

MODEL_SPECS = (
    replace(_SDXL, inpainting_model=_SDXL_INPAINT),
    _SDXL_REFINER,
    _SDXL_INPAINT,
    _SDXL_LIGHTNING,
    _SDXL_TURBO,
    _SD15,
    replace(_KANDINSKY, inpainting_model=_KANDINSKY_INPAINT),
    replace(_KANDINSKY_FLASH, inpainting_model=_KANDINSKY_INPAINT),
    _KANDINSKY_INPAINT,
    replace(_MINI, inpainting_model=_MINI_INPAINT),
    _MINI_INPAINT,
    _MINI_REFINER,
)
