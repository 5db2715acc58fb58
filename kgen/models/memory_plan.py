"""The memory planner: precision, size and placement of each component. Does not import torch.

The model manager applies these rules at each load. `--dry-run` and `kgen doctor` apply them to a
whole job beforehand.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from kgen.errors import KgenError
from kgen.recipes.runtime import Offload

# On a CPU, a model with smaller files stays in fp32 unless `--fast` is set.
LARGE_MODEL_BYTES = 200_000_000
# For libraries not yet imported, images and allocator fragmentation.
HEADROOM_BYTES = 600_000_000
# Reserved beside an offloaded denoiser for auxiliary models, such as depth.
AUXILIARY_RESERVE_BYTES = 400_000_000
MIN_VAE_TILE_SIZE = 256
MIN_QUANTIZED_PARAMETERS = 32 * 32

# The role "exact" always runs in fp32.
type Role = Literal["denoiser", "text", "autoencoder", "control", "exact"]
type HalfDtype = Literal["fp16", "bf16"]
type Precision = Literal["fp32", "fp16", "bf16"]

# Linear layers of repeated blocks. Embeddings and modulations have outliers, and are cheap.
_QUANTIZABLE_PATTERN = re.compile(
    r"(?!.*(conv|resnet|sample|norm|mod|emb|feed_forward\.\d))"
    r".*(blocks|layers|refiner|block)\.\d+\..*weight$"
)


class DeviceInfo(NamedTuple):
    type: str  # "cuda", "mps" or "cpu".
    has_bf16: bool
    budget_bytes: int  # For weights and activations.
    hint: str  # Tells the user how to increase `budget_bytes`.
    host_bytes: int = 0  # RAM that may hold a discrete GPU's offloaded layers.


class ComponentSize(NamedTuple):
    name: str
    role: Role
    size_bytes: int  # In its compute dtype.
    min_bytes: int  # What stays on the device when every layer is offloaded.
    quantized_bytes: int = 0  # Nonzero if its file is quantized.


class Placement(NamedTuple):
    """Where a component's bytes are. Those on disk are read again at each forward pass."""

    device_bytes: int
    host_bytes: int = 0
    disk_bytes: int = 0
    is_offloaded: bool = False  # Whether any weight is copied or converted at each forward pass.


def select_precision(
    role: Role,
    half_dtype: HalfDtype,
    *,
    requested: str,
    device_type: str,
    has_bf16: bool,
    prefers_half: bool,
) -> Precision:
    """`prefers_half` says that the component is large enough to gain from bf16 on a CPU."""
    if role == "exact" or requested == "fp32":
        return "fp32"
    overflows_in_fp16 = role == "autoencoder" and half_dtype == "bf16"
    if requested == "bf16":
        return "bf16"
    if requested == "fp16" and not overflows_in_fp16:
        return "fp16"
    if device_type != "cpu" and not overflows_in_fp16:
        return half_dtype
    return "bf16" if has_bf16 and (device_type != "cpu" or prefers_half) else "fp32"


def get_itemsize(precision: Precision) -> int:
    return 4 if precision == "fp32" else 2


def is_quantizable_weight(name: str, element_count: int) -> bool:
    return element_count >= MIN_QUANTIZED_PARAMETERS and bool(_QUANTIZABLE_PATTERN.match(name))


def count_weight_bytes(
    element_counts: Mapping[str, int], precision: Precision, is_quantized: bool = False
) -> int:
    def get_weight_itemsize(name: str, count: int) -> int:
        if is_quantized and is_quantizable_weight(name, count):
            return 1
        # In fp16, transformers keeps T5's `wo` layers in fp32, where they would overflow.
        return 4 if precision == "fp16" and ".wo." in name else get_itemsize(precision)

    return sum(count * get_weight_itemsize(name, count) for name, count in element_counts.items())


def count_offload_buffer_bytes(element_counts: Mapping[str, int], has_loras: bool) -> int:
    """The largest layer is held in its stored and compute dtypes, plus a LoRA's intermediates."""
    return (20 if has_loras else 10) * max(element_counts.values())


def count_unet_activations(config: Mapping[str, Any], latent_pixel_count: int) -> int:
    """Estimate one batch element's peak: forty feature maps of the first block's width."""
    return 40 * latent_pixel_count * config["block_out_channels"][0]


def count_vae_activations(config: Mapping[str, Any], pixel_count: int) -> int:
    """Estimate the decoder's peak: five full-size feature maps of its second block's width."""
    widths = config.get("decoder_block_out_channels") or config["block_out_channels"]
    return 5 * pixel_count * widths[:2][-1]


def check_component_fits(
    size: ComponentSize, activation_bytes: int, device: DeviceInfo, offload: Offload
) -> None:
    """Raise if the component cannot run with `activation_bytes` to spare."""
    weight_bytes = size.size_bytes if offload == "none" else size.min_bytes
    if (missing_bytes := weight_bytes + activation_bytes - device.budget_bytes) > 0:
        could_offload = size.min_bytes + activation_bytes <= device.budget_bytes
        suggestion = "remove --offload none" if could_offload else "ask for a smaller --size"
        raise KgenError(
            f"this job needs about {missing_bytes / 1e9 + 0.05:.1f} GB more memory on "
            f"{device.type} for its {size.name}; {suggestion}, or {device.hint}"
        )


def place_component(
    size: ComponentSize, reserved_bytes: int, device: DeviceInfo, offload: Offload
) -> Placement:
    """Fill the device beside `reserved_bytes`, then RAM, and leave the rest on disk.

    `offload` "host" and "disk" keep only the minimum on the device.
    """
    fits = size.size_bytes + reserved_bytes <= device.budget_bytes
    if offload == "none" or (offload == "auto" and fits) or size.min_bytes >= size.size_bytes:
        return Placement(size.size_bytes)
    stored_bytes = size.quantized_bytes or size.size_bytes
    resident_bytes = 0
    if offload == "auto" and size.role == "denoiser":
        free_bytes = device.budget_bytes - reserved_bytes - AUXILIARY_RESERVE_BYTES
        resident_bytes = min(max(free_bytes - size.min_bytes, 0), stored_bytes)
    offloaded_bytes = stored_bytes - resident_bytes
    # A text encoder runs once per job, so a copy in RAM would save it no reading.
    uses_host = offload == "host" or (offload == "auto" and size.role != "text")
    host_bytes = min(offloaded_bytes, max(device.host_bytes, 0)) if uses_host else 0
    return Placement(
        resident_bytes + size.min_bytes, host_bytes, offloaded_bytes - host_bytes, is_offloaded=True
    )
