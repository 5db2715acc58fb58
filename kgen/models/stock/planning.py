"""Describe a stock pipeline's checkpoint, and check a job against the pipeline's signature."""

import math
import re
from dataclasses import replace
from typing import Any

from kgen.core.types import Size, format_suggestion
from kgen.errors import InputError, error_location
from kgen.models.catalog import ModelSource, ModelSpec
from kgen.models.catalog.specs import PipelineConfig
from kgen.models.catalog.stock_models import PIPELINE_DEFAULT, STOCK_MODEL
from kgen.models.catalog.video_spec import VideoSpec
from kgen.models.checkpoints.configs import Config, get_config_name, read_json
from kgen.models.checkpoints.hub import fetch_file
from kgen.models.stock.mapping import get_traits, map_tasks
from kgen.models.stock.signatures import (
    FPS_PARAMETERS,
    FRAME_COUNT_PARAMETERS,
    PipelineSignature,
    list_pipeline_packages,
)
from kgen.recipes.jobs import DiffusionJob
from kgen.recipes.pipeline_arguments import parse_pipeline_arguments

MAX_SINGLE_SHOT_FRAMES = 257  # A longer video is made of shots of the pipeline's default length.
_DENOISERS = "transformer", "unet", "decoder"
_TASK_ALIASES = dict.fromkeys(["refine", "animate", "vid2vid"], "img2img") | {"outpaint": "inpaint"}
_RESERVED_PARAMETERS = re.compile(
    "(negative_)?prompt|height|width|generator|num_inference_steps|strength|(mask_|last_)?images?"
    f"|output_type|return_dict|callback.*|num_.*_per_prompt|{'|'.join(FRAME_COUNT_PARAMETERS)}"
    f"|{'|'.join(FPS_PARAMETERS)}"
)


def add_model_index(model: ModelSpec, model_index: Config) -> ModelSpec:
    """Return `model` with the components that its pipeline loads."""
    assert model.pipeline
    signature = next(iter(map_tasks(model.pipeline.class_name).values()))
    # The safety checker's job is done by --safe.
    unused_names = {"safety_checker", "duration_head"}
    if not any("enhance" in key for key in model.pipeline.arguments):
        unused_names.add("prompt_enhancer")
    components = []
    for name in signature.init_parameters.keys() - unused_names:
        match model_index.get(name):
            case [str(library), str()]:
                if library not in {"diffusers", "transformers", *list_pipeline_packages().values()}:
                    raise InputError(
                        f"{name} of {model.name} is custom code, which kgen never runs"
                    )
                components.append(name)
    if not (denoisers := tuple(name for name in _DENOISERS if name in components)):
        raise InputError(f"{model.name} is {signature.name}, but lists no transformer or unet")
    return replace(
        model,
        family=model.family._replace(denoisers=denoisers[:1]),
        components=tuple(sorted(components)),
        pipeline=model.pipeline._replace(model_index=model_index),
    )


def _get_default_size(signature: PipelineSignature, denoiser: Config, vae: Config) -> Size:
    """Repeat the ways in which pipelines fill in `width` and `height`."""
    constants = dict(re.findall(r"self\.default_(\w+) = (\d+)", signature.source))
    levels = (
        vae.get("block_out_channels")
        or vae.get("encoder_block_out_channels")
        or vae.get("dim_mult")
    )
    scale = vae.get("spatial_compression_ratio") or vae.get("scale_factor_spatial")
    scale = scale or 2 ** (len(levels or [1]) - 1)
    sample_size = denoiser.get("sample_size")
    if "sample_size" in constants:  # Any other constant belongs to a VAE that gives 1024 pixels.
        sample_size = 128 if constants["sample_size"] == "128" else None
    sides: list[int] = []
    for side in ("width", "height"):
        latent_side = denoiser.get(f"sample_{side}") or sample_size
        pixel_side = scale * latent_side if isinstance(latent_side, int) else 0
        sides.append(signature.parameters.get(side) or int(constants.get(side, 0)) or pixel_side)
    fallback_size = Size(848, 480) if signature.is_video else Size(1024, 1024)
    return Size(*sides) if all(sides) else fallback_size


def create_stock_spec(source: ModelSource, model_index: Config) -> ModelSpec:
    class_name = str(model_index.get("_class_name"))
    signatures = map_tasks(class_name)
    model = replace(
        STOCK_MODEL, name=str(source.location), source=source, pipeline=PipelineConfig(class_name)
    )
    model = add_model_index(model, model_index)

    def read_config(name: str) -> Config:
        if name not in model.components:
            return {}
        return read_json(fetch_file(source, f"{name}/{get_config_name(name)}"))

    denoiser, vae, scheduler, guider = map(
        read_config, (model.family.denoisers[0], "vae", "scheduler", "guider")
    )
    signature = next(iter(signatures.values()))
    size = _get_default_size(signature, denoiser, vae)
    is_flow_model = "Flow" in scheduler.get("_class_name", "") or scheduler.get("use_flow_sigmas")
    family = model.family._replace(
        supported_keys=model.family.supported_keys + (("shift",) if is_flow_model else ()),
        multilingual=not re.match("CLIP|T5", str((model_index.get("text_encoder") or [""])[-1])),
    )
    model = replace(model, family=family, base_resolution=round(math.sqrt(size.pixels)))
    if guider:
        scale = guider.get("guidance_scale", 7.5) + guider.get("use_original_formulation", 0)
        model = replace(model, guidance=scale if guider.get("enabled", True) else 1)
    if not (frames_parameter := signature.find_parameter(*FRAME_COUNT_PARAMETERS)):
        return model
    traits, defaults = get_traits(signature), signature.parameters
    video_spec = VideoSpec(
        size,
        fps=defaults.get(signature.find_parameter(*FPS_PARAMETERS) or "", traits.fps),
        frame_count=defaults[frames_parameter] or traits.frame_count,
        supports_img2vid="img2vid" in signatures,
        supports_txt2vid="txt2vid" in signatures,
        has_audio="vocoder" in model.components,
    )
    return replace(model, video_spec=video_spec, size_multiple=32)


@error_location("pipeline_arg")
def _check_arguments(arguments: dict[str, Any], signature: PipelineSignature) -> None:
    for key, value in arguments.items():
        if key not in signature.parameters:
            hint = format_suggestion(key, signature.parameters)
            raise InputError(f"{signature.name} has no argument {key}; {hint}")
        if _RESERVED_PARAMETERS.fullmatch(key) or key == get_traits(signature).cfg_parameter:
            raise InputError(f"kgen sets {key} itself; use its own flag, such as --guidance")
        default = signature.parameters[key]
        if isinstance(default, int | float) and isinstance(value, str | tuple):  # As in 3,5.
            raise InputError(f"{key} should be a value such as {default}, not {value!r}")


def _check_keys(job: DiffusionJob, model: ModelSpec, signature: PipelineSignature) -> None:
    """Reject the keys that have no parameter. A record holds the values that are accepted here."""
    traits, parameters = get_traits(signature), signature.parameters
    accepted_values: dict[str, Any] = {"hires": None, "seamless": None}
    if not (job.task == "edit" and traits.takes_references):
        accepted_values["reference"] = None
    if not (traits.cfg_parameter or "guider" in model.components):
        accepted_values["guidance"] = 1
    if "negative_prompt" not in parameters:
        accepted_values["negative"] = ""
    if "num_inference_steps" not in parameters:
        accepted_values["steps"] = 1
    if "strength" not in parameters:
        accepted_values["strength"] = 1
    for key, accepted_value in accepted_values.items():
        value = getattr(job, key, None)
        # An animation's value is a schedule.
        if getattr(value, "source", value) not in (None, (), accepted_value):
            message = f"{model.name} cannot take --{key} in {job.task}, which runs {signature.name}"
            if key == "guidance" and (names := [name for name in parameters if "guidance" in name]):
                message += (
                    f"; it has no classifier-free guidance, but --pipeline-arg sets {names[0]}"
                )
            with error_location(key):
                raise InputError(message)


def _get_default_guidance(signature: PipelineSignature, has_negative_prompt: bool) -> float:
    traits = get_traits(signature)
    # Such a pipeline ignores `true_cfg_scale` unless it has a negative prompt.
    if not traits.cfg_parameter or (
        traits.cfg_parameter == "true_cfg_scale" and not has_negative_prompt
    ):
        return 1
    default = signature.parameters[traits.cfg_parameter]
    # Ideogram 4's default is a schedule that starts at 7.
    return 7 if default is None else default + traits.cfg_offset


def specialize_stock_model[J: DiffusionJob](job: J, model: ModelSpec) -> tuple[J, ModelSpec]:
    assert model.pipeline
    signatures, task = map_tasks(model.pipeline.class_name), _TASK_ALIASES.get(job.task, job.task)
    if not (signature := signatures.get(task)):
        raise InputError(
            f"diffusers has no {task} pipeline for {model.name} ({model.pipeline.class_name}); "
            f"it runs {', '.join(sorted(signatures))}"
        )
    arguments = parse_pipeline_arguments(job.pipeline_arg or ())
    _check_arguments(arguments, signature)
    _check_keys(job, model, signature)
    defaults, video_spec = signature.parameters, model.video_spec
    if job.task in ("img2img", "inpaint") and getattr(job, "strength", None) is None:
        job = job.model_copy(update={"strength": defaults.get("strength", 1)})
    if model.steps == PIPELINE_DEFAULT:
        model = replace(model, steps=defaults.get("num_inference_steps") or 1)
    if model.guidance == PIPELINE_DEFAULT:
        model = replace(model, guidance=_get_default_guidance(signature, job.negative is not None))
    if video_spec:
        values = vars(job)
        frame_count = values["frames"] or round(
            (values["seconds"] or 0) * (values["fps"] or video_spec.fps)
        )
        if video_spec.frame_count < frame_count <= MAX_SINGLE_SHOT_FRAMES:
            video_spec = video_spec._replace(frame_count=frame_count)
        video_spec = video_spec._replace(supports_end_image="last_image" in defaults)
    keys = model.family.supported_keys + (("reference",) if task == "edit" else ())
    assert model.pipeline
    return job, replace(
        model,
        family=model.family._replace(supported_keys=keys),
        video_spec=video_spec,
        pipeline=model.pipeline._replace(arguments={**model.pipeline.arguments, **arguments}),
    )
