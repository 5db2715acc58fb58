"""The catalog of model specs. This package does not import torch."""

from dataclasses import replace

from kgen.models.catalog import (
    flow_image_models,
    keyframe_video_models,
    stock_models,
    unet_models,
    video_models,
)
from kgen.models.catalog.auxiliary_models import (
    AUXILIARY_SOURCES,
    CONTENT_FILTER,
    CONTROLNETS,
    DEPTH_MODELS,
    TRANSLATORS,
)
from kgen.models.catalog.samplers import SAMPLERS
from kgen.models.catalog.specs import (
    BUILT_IN_DIRECTORY,
    FamilySpec,
    LatentSpace,
    ModelSource,
    ModelSpec,
    OriginalCheckpoint,
)

__all__ = [
    "AUXILIARY_SOURCES", "BUILT_IN_DIRECTORY", "CONTENT_FILTER", "CONTROLNETS", "DEPTH_MODELS",
    "MODELS", "PIPELINES", "SAMPLERS", "TRANSLATORS", "FamilySpec", "LatentSpace", "ModelSource",
    "ModelSpec", "OriginalCheckpoint",
]  # fmt: skip

MODELS = {
    model.name: model
    for spec_module in (
        unet_models,
        flow_image_models,
        video_models,
        keyframe_video_models,
        stock_models,
    )
    for model in spec_module.MODEL_SPECS
}
# A model directory or repository takes its defaults from the first spec of its pipeline's family.
PIPELINES = {
    pipeline: replace(model, inpainting_model=None, video_model=None)
    for model in reversed(MODELS.values())
    for pipeline in model.family.pipelines
}
