"""Sources of the published IP-Adapters and their CLIP image encoders."""

from kgen.models.catalog.specs import ModelSource, ModelSpec
from kgen.models.catalog.unet_models import SDXL, STABLE_DIFFUSION

_REPOSITORY = "h94/IP-Adapter"
IP_ADAPTER_NAMES = "plain", "plus"
# Keyed by the family's title and the adapter's name. All four read the ViT-H encoder.
IP_ADAPTERS = {
    (family.title, name): ModelSource(_REPOSITORY, filename=f"{stem}.safetensors")
    for family, name, stem in (
        (SDXL, "plain", "sdxl_models/ip-adapter_sdxl_vit-h"),
        (SDXL, "plus", "sdxl_models/ip-adapter-plus_sdxl_vit-h"),
        (STABLE_DIFFUSION, "plain", "models/ip-adapter_sd15"),
        (STABLE_DIFFUSION, "plus", "models/ip-adapter-plus_sd15"),
    )
}
VIT_H_DIRECTORY = "models/image_encoder"
# Each directory of the repository, with the config values that an adapter's input must match.
IMAGE_ENCODER_CONFIGS = {
    VIT_H_DIRECTORY: {"hidden_size": 1280, "projection_dim": 1024},
    "sdxl_models/image_encoder": {"hidden_size": 1664, "projection_dim": 1280},
}


def has_reference_tokens(model: ModelSpec) -> bool:
    """Return whether the denoiser reads reference images itself, with no IP-Adapter."""
    keys = model.family.supported_keys
    return "reference" in keys and "ip_adapter" not in keys


def get_image_encoder_sources(directory: str) -> tuple[ModelSource, ModelSource]:
    """Return the sources of the config and the weights."""
    return (
        ModelSource(_REPOSITORY, filename=f"{directory}/config.json"),
        ModelSource(_REPOSITORY, filename=f"{directory}/model.safetensors"),
    )
