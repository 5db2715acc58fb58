"""Planning and encoding of `--reference`, shared by the image tasks, `animate` and `vid2vid`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from kgen.core.types import Size, normalize_name, parse_path
from kgen.errors import InputError, error_location
from kgen.media.images import flatten_alpha, read_image, resize_and_center_crop
from kgen.models.catalog import ModelSource, ModelSpec
from kgen.models.catalog.ip_adapters import (
    IP_ADAPTER_NAMES,
    IP_ADAPTERS,
    VIT_H_DIRECTORY,
    get_image_encoder_sources,
    has_reference_tokens,
)
from kgen.models.checkpoints.ip_adapters import find_image_encoder
from kgen.recipes.jobs import DiffusionJob
from kgen.recipes.yaml_loader import STANDARD_STREAM
from kgen.tasks.base import AuxiliaryModelRequirement, ExecutionPlan, LoadedModels

MAX_REFERENCE_PIXELS = 1024 * 1024  # Per reference image.
# By reference mode. The weight is shared among the references.
DEFAULT_WEIGHTS = {"subject": 0.6, "style": 1.0}
DEFAULT_IP_ADAPTERS = {"subject": "plus", "style": "plain"}

_IP_ADAPTER_ROLES = "ip adapter", "image encoder config", "image encoder"
_OFFLINE_HINT = (
    "to work offline, give --ip-adapter a file with an image_encoder directory beside it"
)


def fit_reference_image(image: Image.Image, model: ModelSpec) -> Image.Image:
    """Downscale a large image and crop it to whole tokens, as diffusers' pipeline does."""
    scale = min(1, math.sqrt(MAX_REFERENCE_PIXELS / Size(*image.size).pixels))
    scaled_size = Size(*(max(model.size_multiple, int(length * scale)) for length in image.size))
    image = (
        image.resize(scaled_size, Image.Resampling.LANCZOS)
        if scale < 1
        else resize_and_center_crop(image, scaled_size)
    )
    width, height = (length - length % model.size_multiple for length in scaled_size)
    left, top = (scaled_size.width - width) // 2, (scaled_size.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _limit_image_size(image: Image.Image) -> Image.Image:
    """Bound the size of an image of which the encoder reads the center square at low resolution."""
    if Size(*image.size).pixels <= MAX_REFERENCE_PIXELS and max(image.size) <= 4 * min(image.size):
        return image
    side = min(*image.size, math.isqrt(MAX_REFERENCE_PIXELS))
    return resize_and_center_crop(image, Size(side, side))


@error_location("reference")
def read_reference_images(job: DiffusionJob, model: ModelSpec) -> list[Image.Image]:
    references = job.reference or ()
    paths = [Path(reference.file) for reference in references]
    other_inputs = [getattr(job, key, None) for key in ("image", "mask", "video")]
    all_inputs = [*other_inputs, *(job.control_image or ()), *paths]
    if STANDARD_STREAM in paths and all_inputs.count(STANDARD_STREAM) > 1:
        raise InputError("only one of the images can come from standard input")
    images = (flatten_alpha(read_image(path)) for path in paths)
    if not has_reference_tokens(model):
        return list(map(_limit_image_size, images))
    if any(reference.weight not in (None, 1) for reference in references):
        raise InputError(f"{model.name} cannot weight a reference; give only the file")
    return [fit_reference_image(image, model) for image in images]


@error_location("ip_adapter")
def _resolve_ip_adapter(raw_name: str, model: ModelSpec) -> tuple[str, list[ModelSource]]:
    """Return the adapter's canonical name, and the source of each of `_IP_ADAPTER_ROLES`."""
    if (name := normalize_name(raw_name)) in IP_ADAPTER_NAMES:
        if model.is_built_in or "text_encoder" not in model.components:
            raise InputError(
                f"no published IP-Adapter fits {model.name}; use --model sdxl, or give "
                "--ip-adapter FILE"
            )
        adapter_source = IP_ADAPTERS[model.family.title, name]
        return name, [adapter_source, *get_image_encoder_sources(VIT_H_DIRECTORY)]
    if not (path := parse_path(raw_name).absolute()).is_file():
        raise InputError(f"{raw_name!r} is no IP-Adapter; give plain, plus or a .safetensors file")
    return str(path), [ModelSource(path), *find_image_encoder(path)]


def add_references_to_plan[J: DiffusionJob](plan: ExecutionPlan[J]) -> ExecutionPlan[J]:
    """Return `plan` with its reference images, and with the IP-Adapter that reads them."""
    job = plan.job
    if not job.reference and (job.reference_mode or job.ip_adapter):
        raise InputError("--reference-mode and --ip-adapter need an image; add --reference FILE")
    if not (job.reference and plan.models):
        return plan
    model = plan.models["model"].model
    if model.family.is_end_to_end:
        raise InputError(f"{model.name} reads --reference only in `kgen edit`")
    inputs, requirements = dict(plan.inputs), dict(plan.requirements)
    for index, image in enumerate(read_reference_images(job, model)):
        inputs[f"reference {index}"] = image
    if not has_reference_tokens(model):
        mode = job.reference_mode or "subject"
        name, sources = _resolve_ip_adapter(job.ip_adapter or DEFAULT_IP_ADAPTERS[mode], model)
        job = job.model_copy(update={"reference_mode": mode, "ip_adapter": name})
        for role, source in zip(_IP_ADAPTER_ROLES, sources, strict=True):
            requirements[role] = AuxiliaryModelRequirement(source, _OFFLINE_HINT)
    return replace(plan, job=job, inputs=inputs, requirements=requirements)


def encode_references(plan: ExecutionPlan[Any], loaded_models: LoadedModels) -> None:
    """Encode the plan's reference images into its model, whose every forward pass then has them."""
    if "reference 0" not in plan.inputs:
        return
    from kgen.generate.image_ops import pil_to_tensor
    from kgen.models.auxiliary.ip_adapter import IPAdapter
    from kgen.models.families.image_prompt import ImagePrompt
    from kgen.models.families.stable_diffusion import StableDiffusion

    job, model, manager = plan.job, loaded_models.models["model"], loaded_models.model_manager
    images = [plan.inputs[f"reference {index}"] for index in range(len(job.reference))]
    if not isinstance(model, StableDiffusion):
        model.reference_latents = tuple(
            model.encode_pixels(pil_to_tensor(image, manager.device)) for image in images
        )
        return
    path, encoder_config_path, _ = (
        loaded_models.auxiliary_paths[role] for role in _IP_ADAPTER_ROLES
    )
    adapter = IPAdapter(path, encoder_config_path.parent, manager)
    if adapter.config.cross_attention_dim != model.denoiser_config["cross_attention_dim"]:
        raise InputError(
            f"{path.name} was made for another U-Net; choose one for this family of models"
        )
    key_values = adapter.encode_images(images)
    default_weight = DEFAULT_WEIGHTS[job.reference_mode] / len(images)
    for index, (_, weight) in enumerate(job.reference):
        # Attention is linear in its values.
        key_values[:, index, 1] *= default_weight if weight is None else weight
    negative, positive = key_values.to(manager.device, manager.get_dtype(model.denoiser_component))
    model.image_prompt = ImagePrompt(
        negative, positive, adapter.config.layer_widths, is_style_only=job.reference_mode == "style"
    )
