"""Specs of the video models that extend an image model and generate keyframes first."""

from dataclasses import replace

from kgen.core.types import Size
from kgen.models.catalog import unet_models
from kgen.models.catalog.specs import BUILT_IN_DIRECTORY, ModelSource, OriginalCheckpoint
from kgen.models.catalog.video_spec import ActivationMemoryEstimate, VideoSpec

_KANDINSKY, _MINI = (
    next(spec for spec in unet_models.MODEL_SPECS if spec.name == name)
    for name in ("kandinsky3", "mini")
)
_KEYFRAMES_FILE = "weights/kandinsky_video.pt"
_MOTION_SOURCES = dict.fromkeys(
    ("keyframes", "interpolator"), ModelSource(BUILT_IN_DIRECTORY / "video")
)

_KANDINSKY_VIDEO = replace(
    _KANDINSKY,
    name="kandinsky-video",
    family=unet_models.KANDINSKY._replace(
        class_path="kandinsky_video.KandinskyVideo", pipelines=()
    ),
    original_checkpoint=OriginalCheckpoint(
        ModelSource("ai-forever/KandinskyVideo"),
        _KEYFRAMES_FILE,
        projection=_KEYFRAMES_FILE,
        interpolator="weights/kandinsky_video_interpolation.pt",
    ),
    inpainting_model=None,
    steps=50,
    guidance=6,
    samplers=("ddpm",),
    video_sampler="ddpm",
    # The second interpolation round has one batch element per four frames, and MoVQ runs in fp32.
    video_spec=VideoSpec(
        Size(640, 384),
        30,
        225,
        supports_img2vid=False,
        memory_estimate=ActivationMemoryEstimate(60, 5120),
    ),
    download_size="54.4 GB",
    description="Kandinsky Video 1.0; shares its text encoder and MoVQ with kandinsky3",
)
_MINI_VIDEO = replace(
    _MINI,
    name="mini-video",
    family=unet_models.SDXL._replace(
        class_path="mini_video.MiniVideo", pipelines=(), supported_keys=("lora",)
    ),
    components=(*_MINI.components, *_MOTION_SOURCES),
    component_sources=_MOTION_SOURCES,
    inpainting_model=None,
    size_multiple=32,
    video_spec=VideoSpec(
        size=Size(256, 256),
        fps=24,
        frame_count=49,
        memory_estimate=ActivationMemoryEstimate(12, 160),
        supports_end_image=True,
    ),
    description="mini's landscapes in motion",
)

# The image model specs are repeated here, each linked to its video model.
MODEL_SPECS = (
    replace(_KANDINSKY, video_model=_KANDINSKY_VIDEO),
    replace(_MINI, video_model=_MINI_VIDEO),
    _KANDINSKY_VIDEO,
    _MINI_VIDEO,
)
