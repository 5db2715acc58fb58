"""Which pipeline class runs each task, and the table of what a signature does not show."""

import re
from functools import cache
from typing import Any, NamedTuple

from kgen.errors import InputError
from kgen.models.stock.signatures import REQUIRED, PipelineSignature, read_signature


class PipelineTraits(NamedTuple):
    refusal: str = ""
    cfg_parameter: str | None = None
    cfg_offset: int = 0  # 1 if it computes cond + scale * (cond - uncond), so that 0 is no CFG.
    takes_references: bool = False  # Whether a list of images is one input rather than a batch.
    needs_image: bool = False
    shares_video_weights: bool = False  # Between text-to-video and image-to-video.
    sibling: str = ""  # A class for the same weights, if its name has another stem.
    fps: float = 24
    frame_count: int = 121  # If the signature has no default.


# Each pattern is searched for in the class name.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "Audio|Music|AceStep|Gemma|LLaDA|ShapE|Prior|LDM3D|Layered|UniDiffuser|HDR": {
        "refusal": "its result is not one image or video"
    },
    "Control|Adapter|GLIGEN|DiffEdit|Pix2PixZero|VideoToVideo|VACE|EasyAnimateInpaint|InContext"
    "|ConsisID|SanaWM|TemporalRefine|MultiPrompt": {
        "refusal": "it needs an input besides a prompt, an image and a mask"
    },
    "Upscale|SuperResolution|Refiner": {"refusal": "it is a later stage of another pipeline"},
    "Cosmos": {"refusal": "it loads a guardrail package and that package's models by itself"},
    "ChromaInpaint|GlmImage|OmniGen|Ideogram4P|LDMText|VQDiffusion|Flux2Klein(?!KV)": {
        "cfg_parameter": "guidance_scale"
    },
    "(Cascade|Wuerstchen)Combined": {"cfg_parameter": "prior_guidance_scale"},
    "Krea2|ZImage": {"cfg_offset": 1},
    "Flux2|EditPlus|QwenImage21|GlmImage|ZImageOmni|BriaFibo2": {"takes_references": True},
    "Edit(?!ing)|Pix2Pix|I2I|I2VGen|UnCLIPImg2Img|ImageToVideo": {"needs_image": True},
    "^LTX|Motif|Forcing": {"shares_video_weights": True},
    "SanaVideo": {"sibling": "SanaImageToVideoPipeline"},
    "SanaImageToVideo": {"sibling": "SanaVideoPipeline"},
    "CogVideoX": {"fps": 8, "frame_count": 49},
    "AnimateDiff|EasyAnimate|Latte|PIA|TextToVideo": {"fps": 8},
    "Allegro": {"fps": 15, "frame_count": 88},
    "Wan|Sana|AnyFlow|ChronoEdit": {"fps": 16},
    "Mochi": {"fps": 30},
}
_TASK_SUFFIXES = "", "Img2Img", "Inpaint", "Inpainting", "ImageToVideo", "Image2Video"
_CLASS_NAME = re.compile(rf"(.*?)(?:{'|'.join(_TASK_SUFFIXES)}|Condition)((?:Combined)?Pipeline)")


def get_traits(signature: PipelineSignature) -> PipelineTraits:
    # Without a negative prompt, `guidance_scale` is the input of a distilled guidance embedding.
    names = ["true_cfg_scale"]
    if "negative_prompt" in signature.parameters:
        names.append("guidance_scale")
    traits = PipelineTraits(cfg_parameter=signature.find_parameter(*names))
    for pattern, values in _EXCEPTIONS.items():
        if re.search(pattern, signature.name):
            traits = traits._replace(**values)
    return traits


def list_own_tasks(signature: PipelineSignature) -> list[str]:
    """Return the tasks that this class runs, or raise InputError with the reason for none."""
    parameters, traits = signature.parameters, get_traits(signature)
    required_names = {name for name, default in parameters.items() if default is REQUIRED}
    refusal = traits.refusal if "prompt" in parameters else "it takes no prompt"
    if other_inputs := sorted(required_names - {"prompt", "image", "mask_image"}):
        refusal = refusal or f"it needs {' and '.join(other_inputs)}"
    if refusal:
        raise InputError(f"kgen cannot run {signature.name}, since {refusal}")
    if "mask_image" in parameters:
        return ["inpaint"]
    if "strength" in parameters and not signature.is_video:
        return ["img2img"]
    text_task, image_task = ("txt2vid", "img2vid") if signature.is_video else ("txt2img", "edit")
    if traits.needs_image or "image" in required_names:
        return [image_task]
    takes_image = signature.find_parameter("image", "images") and "Cascade" not in signature.name
    return [text_task, image_task] if takes_image else [text_task]


@cache
def map_tasks(class_name: str) -> dict[str, PipelineSignature]:
    """Return the class for each task that the weights of a `class_name` checkpoint can run."""
    if not (signature := read_signature(class_name)):
        raise InputError(
            f"diffusers has no pipeline class {class_name}, and kgen runs no code from a repository"
        )
    signatures = dict.fromkeys(list_own_tasks(signature), signature)
    traits = get_traits(signature)
    names, match = [traits.sibling], _CLASS_NAME.fullmatch(class_name)
    if match and (traits.shares_video_weights or not signature.is_video):
        names += (match[1] + suffix + match[2] for suffix in _TASK_SUFFIXES)
    for sibling in filter(None, map(read_signature, names)):
        components = {name for name, value in sibling.init_parameters.items() if value is REQUIRED}
        has_components = components <= signature.init_parameters.keys()
        if has_components and sibling.is_video == signature.is_video:
            for task in list_own_tasks(sibling):
                signatures.setdefault(task, sibling)
    return signatures
