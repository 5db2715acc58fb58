"""The models that run through a stock diffusers pipeline, with their authors' defaults."""

from dataclasses import replace

from kgen.core.types import Size
from kgen.models.catalog.specs import (
    FamilySpec,
    LatentSpace,
    ModelSource,
    ModelSpec,
    PipelineConfig,
)
from kgen.models.catalog.video_spec import VideoSpec

PIPELINE_DEFAULT = -1  # For `steps` or `guidance`, until the task selects a pipeline class.

STOCK = FamilySpec(
    title="diffusers pipeline",
    class_path="stock.StockPipelineFamily",
    pipelines=(),
    denoisers=("transformer",),
    latent_space=LatentSpace(16, 8),  # The family measures the real one when it is opened.
    half_dtype="bf16",
    supported_keys=("lora", "pipeline_arg"),
    is_end_to_end=True,
)
# The template of every such model. Its only sampler is the checkpoint's own scheduler.
STOCK_MODEL = ModelSpec(
    name="",
    family=STOCK,
    source=ModelSource(""),
    components=("scheduler", "tokenizer", "text_encoder", "vae", "transformer"),
    size_multiple=16,
    steps=PIPELINE_DEFAULT,
    guidance=PIPELINE_DEFAULT,
    samplers=("default",),
    sampler="default",
    img2img_sampler="default",
    video_sampler="default",
)

_FLOW = STOCK._replace(supported_keys=(*STOCK.supported_keys, "shift"))
_QWEN_IMAGE = replace(
    STOCK_MODEL,
    name="qwen-image",
    family=_FLOW._replace(multilingual=True),
    source=ModelSource("Qwen/Qwen-Image-2512"),
    pipeline=PipelineConfig("QwenImagePipeline", {"negative_prompt": " "}),
    steps=50,
    guidance=4,
    base_resolution=1328,
    download_size="58 GB",
    license="Apache-2.0",
    description="Qwen-Image 2512, 20B; for lettering in English and Chinese",
)
_QWEN_IMAGE_EDIT = replace(
    _QWEN_IMAGE,
    name="qwen-image-edit",
    source=ModelSource("Qwen/Qwen-Image-Edit-2511"),
    pipeline=PipelineConfig("QwenImageEditPlusPipeline", {"negative_prompt": " "}),
    components=(*STOCK_MODEL.components, "processor"),
    steps=40,
    base_resolution=1024,
    description="Qwen-Image-Edit 2511, 20B; edits by instruction, with reference images",
)
_FLUX1_SCHNELL = replace(
    STOCK_MODEL,
    name="flux1-schnell",
    family=_FLOW,
    source=ModelSource("black-forest-labs/FLUX.1-schnell"),
    pipeline=PipelineConfig("FluxPipeline", {"guidance_scale": 0.0, "max_sequence_length": 256}),
    components=(*STOCK_MODEL.components, "tokenizer_2", "text_encoder_2"),
    steps=4,
    guidance=1,
    download_size="34 GB",
    license="Apache-2.0; gated",
    description="FLUX.1 schnell, 12B; four steps",
)
_FLUX1_DEV = replace(
    _FLUX1_SCHNELL,
    name="flux1-dev",
    source=ModelSource("black-forest-labs/FLUX.1-dev"),
    pipeline=PipelineConfig("FluxPipeline", {"guidance_scale": 3.5}),
    steps=50,
    license="FLUX.1 dev Non-Commercial License; gated",
    description="FLUX.1 dev, 12B; guidance-distilled",
)
_LTX2 = replace(
    STOCK_MODEL,
    name="ltx2",
    family=_QWEN_IMAGE.family,
    source=ModelSource("diffusers/LTX-2.3-Diffusers"),
    pipeline=PipelineConfig("LTX2Pipeline"),
    components=(*STOCK_MODEL.components, "audio_vae", "connectors", "vocoder"),
    size_multiple=32,
    steps=30,
    guidance=3,
    base_resolution=640,
    video_spec=VideoSpec(Size(768, 512), fps=24, frame_count=121, has_audio=True),
    download_size="about 95 GB",
    license="LTX-2 Community License, which limits commercial use",
    description="LTX-2.3, 22B; video with stereo sound",
)

MODEL_SPECS = _QWEN_IMAGE, _QWEN_IMAGE_EDIT, _FLUX1_SCHNELL, _FLUX1_DEV, _LTX2
