"""Extracts constructor defaults from diffusers and transformers classes.

`python -m tests.class_defaults` regenerates the table at `DEFAULTS_PATH`.
"""

import inspect
import json

import diffusers
import transformers

from kgen.models.checkpoints.configs import COMPONENT_CLASSES, DEFAULTS_PATH

# These classes are not in COMPONENT_CLASSES: a config file selects them by name.
SCHEDULERS = (
    "DDIM", "DDPM", "DEISMultistep", "DPMSolverMultistep", "DPMSolverSinglestep",
    "EulerAncestralDiscrete", "EulerDiscrete", "FlowMatchEulerDiscrete", "HeunDiscrete",
    "KDPM2AncestralDiscrete", "KDPM2Discrete", "LCM", "LMSDiscrete", "PNDM", "Piflow", "TCD",
    "UniPCMultistep",
)  # fmt: skip
PIPELINES = (
    "StableDiffusionXL", "StableDiffusionXLImg2Img", "StableDiffusionXLInpaint", "Flux2Klein",
    "Flux2KleinInpaint", "Wan", "WanImageToVideo",
)  # fmt: skip
OTHER_CLASSES = (
    "AutoencoderTiny", "ControlNetModel", "ControlNetUnionModel", "DPTImageProcessor",
    "SiglipImageProcessor", "ViTImageProcessor",
)  # fmt: skip


def get_class_defaults(class_name):
    """Return the defaults of a diffusers or transformers class as JSON values."""
    if class_name.endswith("ImageProcessor"):
        defaults = getattr(transformers, f"{class_name}Pil")().to_dict()
        del defaults["image_processor_type"]
    else:
        library = transformers if class_name.endswith("Config") else diffusers
        parameters = inspect.signature(getattr(library, class_name).__init__).parameters
        inherited = inspect.signature(transformers.PreTrainedConfig.__init__).parameters
        defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if parameter.default is not parameter.empty and name not in inherited
        }
    return json.loads(json.dumps(defaults))


def build_defaults_table():
    class_names = {
        *(name for classes in COMPONENT_CLASSES.values() for name in classes.values()),
        *(f"{name}Scheduler" for name in SCHEDULERS),
        *(f"{name}Pipeline" for name in PIPELINES),
        *OTHER_CLASSES,
    }
    return {name: get_class_defaults(name) for name in sorted(class_names)}


if __name__ == "__main__":
    lines = (
        f'"{name}": {json.dumps(defaults)}' for name, defaults in build_defaults_table().items()
    )
    DEFAULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
