"""The family that drives a stock diffusers pipeline, whose modules the model manager owns."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import diffusers
import torch
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only

from kgen.core.stage_timer import measure_stage
from kgen.core.types import PromptPair
from kgen.errors import InputError
from kgen.models.catalog import LatentSpace
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import convert_load_errors, load_tokenizer
from kgen.models.families.end_to_end import EndToEndFamily, GenerationRequest, install_noise_hook
from kgen.models.families.video import AudioWaveform
from kgen.models.lazy_modules import create_lazy_modules
from kgen.models.loader import ModelManager
from kgen.models.stock.mapping import get_traits, map_tasks
from kgen.models.stock.signatures import (
    FPS_PARAMETERS,
    FRAME_COUNT_PARAMETERS,
    REQUIRED,
    PipelineSignature,
)
from kgen.models.text_encoders.qwen import get_language_model_warnings, strip_explicit_emphasis

MAX_CACHED_PROMPTS = 8


def _get_scale_factor(pipeline: Any, pattern: str) -> int:
    return int(next((value for key, value in vars(pipeline).items() if re.match(pattern, key)), 1))


def _call_first(callback: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)  # Pipelines inspect the signature of a scheduler's `step`.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        callback()
        return function(*args, **kwargs)

    return wrapper


class StockPipelineFamily(EndToEndFamily):
    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        self.checkpoint, self.model_manager = checkpoint, model_manager
        self.model = checkpoint.model
        assert self.model.pipeline
        class_name, arguments, self._model_index = self.model.pipeline
        self._arguments = dict(arguments)
        self._signatures, self._classes = map_tasks(class_name), dict[str, Any]()
        self._own_signature = next(iter(self._signatures.values()))
        for name in self.model.components:
            with convert_load_errors(checkpoint.paths[name]):
                self._classes[name] = simple_get_class_obj(*self._model_index[name])
        self._modules = create_lazy_modules(checkpoint, self._classes, model_manager)
        self._denoiser = self._modules[self.model.family.denoisers[0]]
        self._vae = self._modules.get("vae", self._denoiser)
        self.denoiser_component, self.vae_component = self._denoiser.component, self._vae.component
        components = (module.component for module in self._modules.values())
        self.text_encoder_components = [spec for spec in components if spec.role == "text"]
        self._encoded_prompts: dict[str, Any] = {}
        with convert_load_errors(self.denoiser_component.path.parent):
            self._measure_latent_space(self._build_pipeline(self._own_signature))

    def _measure_latent_space(self, pipeline: Any) -> None:
        """Replace planning's estimates with the pipeline's own size constraints."""
        scale = _get_scale_factor(pipeline, "(vae|movq)_(scale_factor(_spatial)?$|spatial_)")
        patch_size = tree_leaves([self._denoiser.config.get("patch_size") or 1])[-1]
        processor_config = getattr(getattr(pipeline, "image_processor", None), "config", {})
        moduli = [2, scale * patch_size, processor_config.get("vae_scale_factor", 1)]
        moduli += map(int, re.findall(r"\bheight % (\d+)", self._own_signature.source))
        self.model = replace(self.model, size_multiple=math.lcm(*moduli))
        channels = self._vae.config.get("latent_channels") or self._vae.config.get("z_dim") or 4
        self.latent_space = LatentSpace(channels, max(scale, 2))
        self._frame_interval = _get_scale_factor(pipeline, "vae_.*temporal")

    def _load_component(self, name: str, guidance_scale: float = 1) -> Any:
        if name in self._modules:
            return self._modules[name]
        if not issubclass(self._classes[name], diffusers.ConfigMixin):
            return load_tokenizer(self._classes[name], self.checkpoint.paths[name])
        config = self.checkpoint.read_config(name)
        if name == "scheduler":
            config |= self.model.scheduler_overrides
        elif name == "guider":
            scale = guidance_scale - config.get("use_original_formulation", 0)
            config |= {"guidance_scale": scale, "enabled": guidance_scale > 1}
        return self._classes[name].from_config(config)

    def _build_pipeline(self, signature: PipelineSignature, guidance_scale: float = 1) -> Any:
        arguments = {}
        for name, default in signature.init_parameters.items():
            match self._model_index.get(name):
                case _ if name in self._classes:
                    arguments[name] = self._load_component(name, guidance_scale)
                case [str() | None, _]:  # An absent or unused component.
                    arguments[name] = None
                case value if value is not None or default is REQUIRED:
                    arguments[name] = value
        # The originals would load every module, to look for offloading hooks.
        overrides: Any = dict.fromkeys(["device", "_execution_device"], self.model_manager.device)
        overrides["maybe_free_model_hooks"] = lambda _: None
        pipeline_class = type(signature.name, (getattr(diffusers, signature.name),), overrides)
        pipeline = pipeline_class(**arguments)
        pipeline.set_progress_bar_config(disable=True)
        if hasattr(pipeline, "encode_prompt"):
            pipeline.encode_prompt = partial(self._encode_prompt, pipeline.encode_prompt)
        return pipeline

    @measure_stage("prompt_encoding")
    def _encode_prompt(self, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Encode a text once per job, so that a video's frames do not reload the text encoder."""
        plain_types = str, int, float, type(None), torch.device, torch.dtype
        if not all(isinstance(leaf, plain_types) for leaf in tree_leaves((args, kwargs))):
            return encode(*args, **kwargs)
        if (key := repr((args, kwargs))) not in self._encoded_prompts:
            recent_items = list(self._encoded_prompts.items())[1 - MAX_CACHED_PROMPTS :]
            self._encoded_prompts = dict(recent_items) | {key: encode(*args, **kwargs)}
        return tree_map_only(torch.Tensor, torch.clone, self._encoded_prompts[key])

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        parameters = self._own_signature.parameters | self._arguments
        names = [name for name in self._classes if name.startswith("tokenizer")]
        limit = (parameters.get("max_sequence_length") or 0) if names else 0

        def count_tokens(text: str) -> int:
            return len(self._load_component(names[-1])(text).input_ids) if limit else 0

        warnings = get_language_model_warnings(self.model.name, prompts, limit, count_tokens)
        if prompts.negative and "negative_prompt" not in parameters:
            warnings.append(f"{self.model.name} takes no negative prompt, so it ignores this one")
        return warnings

    def _map_request(self, request: GenerationRequest, signature: PipelineSignature) -> Any:
        traits, defaults = get_traits(signature), signature.parameters
        prompt, negative = (text and strip_explicit_emphasis(text) for text in request.prompts)
        if request.guidance_scale > 1 and not (traits.cfg_parameter or "guider" in self._classes):
            raise InputError(f"{signature.name} has no classifier-free guidance; use --guidance 1")
        if request.guidance_scale > 1 and traits.cfg_parameter == "true_cfg_scale":
            negative = negative or self._arguments.get("negative_prompt", "")  # None disables CFG.
        frame_count, images = request.frame_count, list(request.images)
        if frame_count not in (defaults.get("num_frames"), traits.frame_count):
            frame_count += (1 - frame_count) % self._frame_interval
        values = {
            "prompt": prompt, "negative_prompt": negative, **request.size._asdict(),
            "num_inference_steps": request.steps, "generator": request.generator,
            "image": images[0] if len(images) == 1 else images or None, "images": images or None,
            "mask_image": request.mask, "last_image": request.last_image, "output_type": "pil",
            "strength": max(request.strength, 1 / request.steps),
            traits.cfg_parameter or "": max(request.guidance_scale - traits.cfg_offset, 0),
            **dict.fromkeys(FRAME_COUNT_PARAMETERS, frame_count),
            **dict.fromkeys(FPS_PARAMETERS, request.fps),
        }  # fmt: skip
        values = self._arguments | {key: item for key, item in values.items() if item is not None}
        if "guidance_schedule" in defaults:  # It excludes a constant scale.
            is_scheduled = request.guidance_scale == self.model.guidance
            values["guidance_scale" if is_scheduled else "guidance_schedule"] = None
        return {name: value for name, value in values.items() if name in defaults}

    def _run_model(
        self, request: GenerationRequest, report_step: Callable[[], Any]
    ) -> tuple[list[Image.Image], AudioWaveform | None]:
        if not (signature := self._signatures.get(request.task)):
            raise InputError(f"diffusers has no {request.task} pipeline for {self.model.name}")
        pipeline = self._build_pipeline(signature, request.guidance_scale)
        arguments = self._map_request(request, signature)
        image_count = math.ceil(request.frame_count / self._frame_interval) + len(request.images)
        token_count = image_count * request.size.pixels // max(self.model.size_multiple, 16) ** 2
        self._vae.reserve_for_decoding(request.size.pixels * request.frame_count)
        self._denoiser.reserve_for_denoising(token_count)
        if request.noise_hook:
            install_noise_hook(pipeline.scheduler, request.noise_hook)
        if "callback_on_step_end" in signature.parameters:
            arguments["callback_on_step_end"] = _call_first(report_step, lambda *_: {})
        else:
            pipeline.scheduler.step = _call_first(report_step, pipeline.scheduler.step)
        result = pipeline(**arguments)
        if (audio := getattr(result, "audio", None)) is not None:
            sample_rate = pipeline.vocoder.config.output_sampling_rate
            audio = AudioWaveform(audio[0].float().clamp(-1, 1).T, sample_rate)
        return tree_leaves(result[0][0]), audio
