"""A whole job's memory plan, from its model's file headers or published sizes. No torch."""

import math
from pathlib import Path
from typing import NamedTuple

from kgen.core.types import Size
from kgen.models import memory_plan
from kgen.models.catalog import MODELS, ModelSpec
from kgen.models.checkpoints import single_file, transformer_file
from kgen.models.checkpoints.checkpoint import Checkpoint, download_model, get_model_disk_bytes
from kgen.models.checkpoints.hub import list_file_names, select_weight_files
from kgen.models.checkpoints.safetensors_header import read_tensor_shapes
from kgen.models.memory_plan import ComponentSize, DeviceInfo, Placement, Precision, Role
from kgen.recipes.runtime import RuntimeConfig

_VAE_ROLES: dict[str, Role] = {"vae": "autoencoder", "movq": "exact"}
_PUBLISHED_LAYER_PARAMETERS = 40_000_000  # The largest layers of published denoisers are near this.
# For the VAE and the libraries, so that a suggested video size still fits after the download.
UNDOWNLOADED_RESERVE_BYTES = 2_000_000_000
_DEFAULT_VAE_CONFIG = {"block_out_channels": (128, 256)}


class PublishedSize(NamedTuple):
    """Millions of parameters, and the denoiser's peak activation count per pixel of an image."""

    denoiser: int
    text_encoders: int
    vae: int
    activations_per_pixel: int = 0  # A video model's are in its `VideoSpec`.


# By family title, or by name for a stock pipeline. They stand in until a model is downloaded.
PUBLISHED_SIZES = {
    "SDXL": PublishedSize(2567, 818, 84, 200),
    "Stable Diffusion 1.5": PublishedSize(860, 123, 84, 200),
    "Kandinsky 3": PublishedSize(3060, 8600, 270, 240),
    "FLUX.2 klein": PublishedSize(3875, 4020, 84, 336),
    "Z-Image": PublishedSize(6155, 4020, 84, 420),
    "Kandinsky 6": PublishedSize(3200, 8300, 246),
    "Wan": PublishedSize(5000, 5700, 705),
    "qwen-image": PublishedSize(20430, 8290, 127, 336),
    "qwen-image-edit": PublishedSize(20430, 8290, 127, 672),
    "flux1-schnell": PublishedSize(11890, 4885, 84, 336),
    "flux1-dev": PublishedSize(11900, 4885, 84, 336),
    "ltx2": PublishedSize(19000, 12190, 730),
}


class Workload(NamedTuple):
    size: Size
    frame_count: int = 1  # Of a generated video.
    has_init_image: bool = False
    fast: bool = False


class MemoryPlan(NamedTuple):
    device: DeviceInfo
    placements: dict[str, Placement]  # By component name.
    activation_bytes: int


class _ComponentWeights(NamedTuple):
    role: Role
    element_counts: dict[str, int]
    quantized_bytes: int = 0
    is_offloadable: bool = True


def _get_role(model: ModelSpec, component: str) -> Role | None:
    if component in model.family.denoisers:
        return "denoiser"
    return "text" if component.startswith("text_encoder") else _VAE_ROLES.get(component)


def _read_weights(checkpoint: Checkpoint, component: str, role: Role) -> _ComponentWeights | None:
    """Return None for a pickle, whose header only torch can read."""
    path, file_bytes = checkpoint.paths[component], 0
    if role == "denoiser" and "weights" in checkpoint.paths:
        path = checkpoint.paths["weights"]
        if path.suffix not in (".safetensors", ".gguf"):
            return None
        shapes, file_bytes = transformer_file.read_transformer_shapes(path), path.stat().st_size
    elif path.is_file():
        shapes = single_file.read_component_shapes(path, component)
    else:
        files = [path / name for name in select_weight_files(list_file_names(path))]
        if not files or any(file.suffix != ".safetensors" for file in files):
            return None
        shapes = {name: shape for file in files for name, shape in read_tensor_shapes(file).items()}
    element_counts = {name: math.prod(shape) for name, shape in shapes.items()}
    is_clip = any(name.endswith("position_embedding.weight") for name in shapes)
    return _ComponentWeights(
        role,
        element_counts,
        quantized_bytes=file_bytes if file_bytes < 2 * sum(element_counts.values()) else 0,
        is_offloadable=role == "denoiser" or (role == "text" and (path.is_file() or not is_clip)),
    )


def _get_published_size(model: ModelSpec) -> PublishedSize | None:
    return PUBLISHED_SIZES.get(model.name if model.pipeline else model.family.title)


def _list_published_weights(model: ModelSpec) -> dict[str, _ComponentWeights]:
    if (published_size := _get_published_size(model)) is None:
        return {}

    def split_into_layers(millions: int) -> dict[str, int]:
        layer_count = math.ceil(millions * 10**6 / _PUBLISHED_LAYER_PARAMETERS)
        return {f"blocks.{i}.weight": millions * 10**6 // layer_count for i in range(layer_count)}

    vae_name = next(name for name in model.components if name in _VAE_ROLES)
    return {
        "text_encoder": _ComponentWeights("text", split_into_layers(published_size.text_encoders)),
        vae_name: _ComponentWeights(
            _VAE_ROLES[vae_name], split_into_layers(published_size.vae), is_offloadable=False
        ),
        model.family.denoisers[0]: _ComponentWeights(
            "denoiser", split_into_layers(published_size.denoiser)
        ),
    }


def _list_weights(model: ModelSpec, checkpoint: Checkpoint | None) -> dict[str, _ComponentWeights]:
    if checkpoint is None:
        return _list_published_weights(model)
    return {
        component: weights
        for component in model.components
        if (role := _get_role(model, component))
        and (weights := _read_weights(checkpoint, component, role))
    }


def _count_denoiser_activations(
    model: ModelSpec, checkpoint: Checkpoint | None, workload: Workload
) -> int:
    size = workload.size.round_up(model.size_multiple)
    if model.video_spec:
        return model.video_spec.memory_estimate.estimate_denoising(
            size, min(workload.frame_count, model.video_spec.frame_count), workload.has_init_image
        )
    published_size = _get_published_size(model)
    if checkpoint and published_size:
        config = checkpoint.read_config(model.family.denoisers[0])
        if "block_out_channels" in config:
            latent_pixel_count = size.pixels // model.family.latent_space.vae_scale_factor**2
            return memory_plan.count_unet_activations(config, latent_pixel_count)
    return published_size.activations_per_pixel * size.pixels if published_size else 0


def _is_large(weights: _ComponentWeights) -> bool:
    return 2 * sum(weights.element_counts.values()) > memory_plan.LARGE_MODEL_BYTES


def plan_memory(
    model: ModelSpec, workload: Workload, device: DeviceInfo, runtime_config: RuntimeConfig
) -> MemoryPlan:
    """Place each component as the model manager would, or raise KgenError if the job cannot fit."""
    checkpoint = None if get_model_disk_bytes(model) is None else download_model(model)
    all_weights = _list_weights(model, checkpoint)

    def select_precision(role: Role) -> Precision:
        return memory_plan.select_precision(
            role,
            model.family.half_dtype,
            requested=runtime_config.precision,
            device_type=device.type,
            has_bf16=device.has_bf16,
            prefers_half=workload.fast or any(map(_is_large, all_weights.values())),
        )

    sizes = []
    for name, (role, element_counts, quantized_bytes, is_offloadable) in all_weights.items():
        is_quantized = role == "denoiser" and runtime_config.quantize in ("int8", "fp8")
        size_bytes = memory_plan.count_weight_bytes(
            element_counts, select_precision(role), is_quantized
        )
        buffer_bytes = memory_plan.count_offload_buffer_bytes(element_counts, has_loras=False)
        min_bytes = min(size_bytes, buffer_bytes) if is_offloadable else size_bytes
        sizes.append(ComponentSize(name, role, size_bytes, min_bytes, quantized_bytes))

    itemsize = memory_plan.get_itemsize(select_precision("denoiser"))
    vae_bytes = sum(size.size_bytes for size in sizes if size.name in _VAE_ROLES)
    tile_bytes = 0
    if model.video_spec:
        reserved_bytes = vae_bytes if checkpoint else max(vae_bytes, UNDOWNLOADED_RESERVE_BYTES)
        model.video_spec.check_memory(
            workload.size,
            workload.frame_count,
            has_init_image=workload.has_init_image,
            size_multiple=model.size_multiple,
            available_values=(device.budget_bytes - reserved_bytes) / itemsize,
            hint=device.hint,
        )
    elif vae_name := next((name for name in all_weights if name in _VAE_ROLES), None):
        config = checkpoint.read_config(vae_name) if checkpoint else {}
        tile_bytes = itemsize * memory_plan.count_vae_activations(
            _DEFAULT_VAE_CONFIG | config,
            min(workload.size.pixels, memory_plan.MIN_VAE_TILE_SIZE**2),
        )
    activation_bytes = itemsize * _count_denoiser_activations(model, checkpoint, workload)

    placements = {}
    for size in sorted(sizes, key=lambda size: size.role != "denoiser"):
        required_bytes = {"denoiser": activation_bytes, "text": 0}.get(size.role, tile_bytes)
        memory_plan.check_component_fits(size, required_bytes, device, runtime_config.offload)
        if size.role == "denoiser":
            required_bytes = max(required_bytes, vae_bytes + tile_bytes)
        placements[size.name] = memory_plan.place_component(
            size, required_bytes, device, runtime_config.offload
        )
    return MemoryPlan(device, placements, activation_bytes)


def describe_placement(placement: Placement, device_type: str) -> str:
    locations = {
        f"on {device_type}": placement.device_bytes,
        "in RAM": placement.host_bytes,
        "read from disk": placement.disk_bytes,
    }
    return " and ".join(
        f"{format_gigabytes(byte_count)} {location}"
        for location, byte_count in locations.items()
        if byte_count
    )


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e8 else f"{byte_count / 1e6:.0f} MB"


def describe_download(model: ModelSpec) -> str | None:
    """Return the size that a first run downloads, or None if `model` is on disk."""
    if isinstance(model.source.location, Path) and not model.component_sources:
        return None
    if get_model_disk_bytes(model) is not None:
        return None
    is_catalog_model = model.name != str(model.source.location) and model.download_size
    return model.download_size if is_catalog_model else "the files that `kgen pull --dry-run` lists"


def get_public_name(model: ModelSpec) -> str:
    """Return a name for `model` that reveals no path and no private repository."""
    return model.name if model.name in MODELS else f"{model.family.title} checkpoint"
