"""Serializes a trained LoRA under key names that both ComfyUI and diffusers load in full."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from kgen import __version__
from kgen.models.catalog.flow_image_models import KLEIN, Z_IMAGE
from kgen.models.catalog.unet_models import SDXL, STABLE_DIFFUSION
from kgen.models.families.base import ModelFamily
from kgen.models.lora.key_tables import KLEIN_TABLE
from kgen.train.adapter import LoraMatrices
from kgen.train.loop import DivergenceError
from kgen.train.plan import TrainingPlan

_LDM_RESNET_NAMES = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_KLEIN_SOURCES = {
    target: source for source, targets in KLEIN_TABLE.layers.items() for target in targets
}


def _keep_diffusers_name(name: str, config: dict[str, Any]) -> str:
    return name


def _convert_to_ldm_name(name: str, config: dict[str, Any]) -> str:
    """Return the LDM name, whose sequential block index also counts resampling blocks."""
    match = re.fullmatch(r"(down|mid|up)_blocks?\.?(\d*)\.(resnets|attentions)\.(\d+)\.(.+)", name)
    assert match
    direction, level, kind, index, suffix = match.groups()
    child = int(kind == "attentions")
    suffix = _LDM_RESNET_NAMES.get(suffix, suffix)
    if direction == "mid":
        return f"middle_block.{2 * int(index) + child}.{suffix}"
    block_number = (
        int(level) * (config["layers_per_block"] + 1) + int(index) + (direction == "down")
    )
    return f"{'input' if direction == 'down' else 'output'}_blocks.{block_number}.{child}.{suffix}"


def _convert_to_klein_name(name: str, config: dict[str, Any]) -> str:
    stack, index, layer = name.split(".", 2)
    return _KLEIN_SOURCES[f"{stack}.#.{layer}"].replace("#", index)


def _format_kohya_layer(name: str, down: Tensor, up: Tensor) -> dict[str, Tensor]:
    stem = f"lora_unet_{name.replace('.', '_')}"
    alpha = torch.tensor(len(down))
    return {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up, f"{stem}.alpha": alpha}


def _format_peft_layer(name: str, down: Tensor, up: Tensor) -> dict[str, Tensor]:
    """ComfyUI accepts Z-Image's unfused names behind this prefix, but not behind `lora_unet_`."""
    stem = f"diffusion_model.{name}"
    return {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}


class LoraFormat(NamedTuple):
    convert_name: Callable[[str, dict[str, Any]], str]
    # Without a version, the web UI treats any LoRA with metadata as Stable Diffusion 1's.
    version: str
    architecture: str
    implementation: str
    format_layer: Callable[[str, Tensor, Tensor], dict[str, Tensor]] = _format_kohya_layer


_LORA_FORMATS = {
    SDXL.title: LoraFormat(
        _convert_to_ldm_name,
        "sdxl_base_v1-0",
        "stable-diffusion-xl-v1-base",
        "https://github.com/Stability-AI/generative-models",
    ),
    STABLE_DIFFUSION.title: LoraFormat(
        _keep_diffusers_name, "sd_v1", "stable-diffusion-v1", "diffusers"
    ),
    KLEIN.title: LoraFormat(
        _convert_to_klein_name,
        "flux_2_klein",
        "flux-2-klein",
        "https://github.com/black-forest-labs/flux2",
    ),
    Z_IMAGE.title: LoraFormat(
        _keep_diffusers_name,
        "z_image",
        "z-image",
        "https://github.com/Tongyi-MAI/Z-Image",
        _format_peft_layer,
    ),
}


def _build_state_dict(matrices: LoraMatrices, model: ModelFamily) -> dict[str, Tensor]:
    """Build fp16 tensors. Originally fused q/k/v layers become one layer of triple rank."""
    lora_format = _LORA_FORMATS[model.model.family.title]
    fused_layers = defaultdict(list)
    for name, pair in matrices.items():
        fused_layers[lora_format.convert_name(name, model.denoiser_config)].append(pair)
    tensors: dict[str, Tensor] = {}
    for name, pairs in fused_layers.items():
        downs, ups = zip(*pairs, strict=True)
        down = torch.cat(downs)
        up = torch.block_diag(*ups) if len(ups) > 1 else ups[0]
        tensors |= lora_format.format_layer(name, down, up)
    return {key: tensor.half().contiguous() for key, tensor in tensors.items()}


def _build_metadata(
    plan: TrainingPlan, model: ModelFamily, title: str, step: int
) -> dict[str, object]:
    """Build metadata without paths or timestamps. Caption tags require `keep_captions`."""
    settings = plan.settings
    resolution = plan.resolution[-1]
    lora_format = _LORA_FORMATS[plan.model.family.title]
    prediction = model.scheduler_config.get("prediction_type")
    tags = Counter(
        tag.strip()
        for example in plan.examples
        for tag in (example.caption or "").split(",")
        if tag
    )
    with_convolutions = plan.layers == "all" and "unet" in plan.model.family.denoisers
    arguments = {"conv_dim": str(settings.rank), "conv_alpha": str(settings.rank)}
    return {
        "ss_base_model_version": lora_format.version,
        "ss_sd_model_name": PurePath(plan.model.name).name,
        "ss_output_name": title,
        "ss_network_module": "networks.lora",
        "ss_network_dim": settings.rank,
        "ss_network_alpha": settings.rank,
        "ss_network_args": json.dumps(arguments) if with_convolutions else None,
        "ss_steps": step,
        "ss_max_train_steps": plan.steps,
        "ss_total_batch_size": plan.batch_size,
        "ss_learning_rate": plan.learning_rate,
        "ss_optimizer": "AdamW",
        "ss_resolution": (resolution, resolution),
        "ss_noise_offset": plan.noise_offset,
        "ss_caption_dropout_rate": settings.caption_dropout,
        "ss_num_train_images": sum(example.repeats for example in plan.examples),
        "ss_seed": settings.seed,
        "ss_training_comment": f"kgen {__version__}",
        "ss_tag_frequency": json.dumps({"pictures": tags}) if settings.keep_captions else None,
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": f"{lora_format.architecture}/lora",
        "modelspec.implementation": lora_format.implementation,
        "modelspec.title": title,
        "modelspec.resolution": f"{resolution}x{resolution}",
        "modelspec.trigger_phrase": settings.trigger,
        "modelspec.prediction_type": "v" if prediction == "v_prediction" else prediction,
    }


def serialize_lora(
    matrices: LoraMatrices, plan: TrainingPlan, model: ModelFamily, title: str, step: int
) -> bytes:
    tensors = _build_state_dict(matrices, model)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise DivergenceError(f"the weights are too large to save after step {step}")
    serialized_tensors = save(tensors)
    digest = hashlib.sha256(
        serialized_tensors[8 + int.from_bytes(serialized_tensors[:8], "little") :]
    ).hexdigest()
    metadata = _build_metadata(plan, model, title, step) | {"sshs_model_hash": digest}
    # A file name may contain bytes that are invalid UTF-8.
    string_metadata = {
        key: str(value).encode(errors="replace").decode()
        for key, value in metadata.items()
        if value is not None
    }
    return save(tensors, string_metadata)
