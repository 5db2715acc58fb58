"""Read model configs and fill in missing keys with class defaults, without importing torch.

A published config has only the keys of the version that wrote it. diffusers and transformers take
the others from the class's signature, which planning cannot import, so `class_defaults.json` lists
them. `python -m tests.class_defaults` regenerates that file, and a test compares the two.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from kgen.errors import InputError
from kgen.models.catalog import flow_image_models, unet_models, video_models
from kgen.models.catalog.specs import FamilySpec

type Config = dict[str, Any]

DEFAULTS_PATH = Path(__file__).with_name("class_defaults.json")

_UNET_CLASSES = {
    "unet": "UNet2DConditionModel",
    "text_encoder": "CLIPTextConfig",
    "text_encoder_2": "CLIPTextConfig",
}
# The class that loads each component, by family title. A published config need not name it.
# Any other component, such as a scheduler or Stable Diffusion's VAE, has its `_class_name`.
COMPONENT_CLASSES: Mapping[str, Mapping[str, str]] = {
    unet_models.STABLE_DIFFUSION.title: _UNET_CLASSES,
    unet_models.SDXL.title: _UNET_CLASSES,
    unet_models.KANDINSKY.title: {
        "unet": "Kandinsky3UNet",
        "movq": "VQModel",
        "text_encoder": "T5Config",
    },
    flow_image_models.KLEIN.title: {
        "transformer": "Flux2Transformer2DModel",
        "vae": "AutoencoderKLFlux2",
        "text_encoder": "Qwen3Config",
    },
    flow_image_models.Z_IMAGE.title: {
        "transformer": "ZImageTransformer2DModel",
        "vae": "AutoencoderKL",
        "text_encoder": "Qwen3Config",
    },
    video_models.WAN.title: {
        "transformer": "WanTransformer3DModel",
        "transformer_2": "WanTransformer3DModel",
        "vae": "AutoencoderKLWan",
        "text_encoder": "UMT5Config",
    },
    video_models.KANDINSKY_6.title: {
        "transformer": "Kandinsky6Transformer3DModel",
        "vae": "AutoencoderKLHunyuanVideo",
        "audio_vae": "MMAudioVAE",
        "vocoder": "MMAudioVocoder",
        "text_encoder": "Qwen2_5_VLConfig",
        "text_encoder_2": "CLIPTextConfig",
    },
}
_BEFORE_TIMESTEP_SPACING = re.compile(r"0\.(\d|1[0-7])\.")  # diffusers added the key in 0.18


def read_json(path: Path, expected_type: type = dict) -> Any:
    try:
        if not isinstance(value := json.loads(path.read_bytes()), expected_type):
            raise ValueError("its top-level value has the wrong type")
        return value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); restore it or download it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@cache
def _load_class_defaults() -> dict[str, Config]:
    return read_json(DEFAULTS_PATH)


def complete_config(config: Config, class_name: str | None = None) -> Config:
    """Add the defaults of `class_name`, or else of the config's `_class_name`, if it is known."""
    defaults = dict(_load_class_defaults().get(class_name or str(config.get("_class_name")), {}))
    # A config older than diffusers 0.18, such as Stable Diffusion 1.5's, uses the default spacing
    # of the selected scheduler class.
    if _BEFORE_TIMESTEP_SPACING.match(str(config.get("_diffusers_version"))):
        defaults.pop("timestep_spacing", None)
    return defaults | config


def complete_component_config(config: Config, family: FamilySpec, component: str) -> Config:
    return complete_config(config, COMPONENT_CLASSES.get(family.title, {}).get(component))


def get_config_name(component: str) -> str:
    kind = re.search("scheduler|guider", component)
    return f"{kind[0]}_config.json" if kind else "config.json"
