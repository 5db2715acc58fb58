"""Planning and execution of `--control` and `--control-image`, shared by all tasks."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from kgen.core.types import Size, normalize_name
from kgen.errors import InputError, error_location
from kgen.media.depth_maps import convert_depth_map_to_8_bit, is_depth_map
from kgen.media.images import IMAGE_SUFFIXES, flatten_alpha, read_image, resize_and_center_crop
from kgen.models.catalog import CONTROLNETS, DEPTH_MODELS, ModelSource, ModelSpec
from kgen.models.catalog.auxiliary_models import UNION_MODE_COUNTS
from kgen.models.checkpoints.checkpoint import find_source
from kgen.models.checkpoints.controlnets import check_union_kind, read_controlnet_config
from kgen.models.checkpoints.hub import fetch_component
from kgen.recipes.controls import CONTROL_KINDS, PREPROCESSED_KINDS, Control
from kgen.recipes.jobs import DiffusionJob
from kgen.recipes.yaml_loader import STANDARD_STREAM
from kgen.tasks.base import AuxiliaryModelRequirement, ExecutionPlan, LoadedModels

if TYPE_CHECKING:
    from kgen.generate.control import ControlInput

# One entry per control: the user's image, or None if none was given. Only a depth map has mode L.
type ControlImages = list[Image.Image | None]

_OFFLINE_HINT = (
    "to work offline, name a ControlNet directory and give a preprocessed --control-image"
)


def _get_controlnet_source(control: Control, model: ModelSpec) -> ModelSource:
    if name := control.file or model.controls.get(control.kind):
        return find_source(name, CONTROLNETS, "ControlNet")
    alternatives = f", or use {' or '.join(model.controls)}" if model.controls else ""
    raise InputError(
        f"{model.name} has no default ControlNet for {control.kind}; name one, as in "
        f"{control.kind}=DIRECTORY{alternatives}"
    )


@error_location("control")
def resolve_control(control: Control, model: ModelSpec) -> Control:
    """Return `control` with its ControlNet's canonical name, and validate a local ControlNet."""
    if control.file.lower().endswith(IMAGE_SUFFIXES):
        raise InputError("an image goes after --control-image, beside --control depth or edges")
    source = _get_controlnet_source(control, model)
    if source in UNION_MODE_COUNTS:
        check_union_kind(control.file, control.kind, CONTROL_KINDS[: UNION_MODE_COUNTS[source]])
    if not control.file or normalize_name(control.file) in CONTROLNETS:
        return control._replace(file=normalize_name(control.file))
    if isinstance(source.location, Path):
        read_controlnet_config(
            fetch_component(source), name=source.location.name, kind=control.kind, unet_config={}
        )
    return control._replace(file=str(source.location))


def _read_control_image(path: Path, is_preprocessed: bool, may_be_depth_map: bool) -> Image.Image:
    """Read an image. A preprocessed one gets no color conversion, and black for transparency."""
    image = read_image(path, apply_profile=not is_preprocessed, keep_16_bit=may_be_depth_map)
    if may_be_depth_map and not is_preprocessed and is_depth_map(image):
        return convert_depth_map_to_8_bit(image)
    return flatten_alpha(image, (0, 0, 0)) if is_preprocessed else flatten_alpha(image)


@error_location("control_image")
def read_control_images(job: DiffusionJob) -> ControlImages:
    controls, paths = job.control or (), job.control_image or ()
    if not paths:
        return [None] * len(controls)
    other_inputs = (getattr(job, key, None) for key in ("image", "mask", "video"))
    paths *= len(controls) // len(paths)
    requests = [(path, bool(control.file)) for path, control in zip(paths, controls, strict=True)]
    if [*other_inputs, *(path for path, _ in set(requests))].count(STANDARD_STREAM) > 1:
        raise InputError("only one of the images can come from standard input")
    depth_paths = {
        path for path, control in zip(paths, controls, strict=True) if control.kind == "depth"
    }
    images_by_request = {
        (path, is_preprocessed): _read_control_image(path, is_preprocessed, path in depth_paths)
        for path, is_preprocessed in dict.fromkeys(requests)
    }
    return [images_by_request[request] for request in requests]


def add_controls_to_plan[J: DiffusionJob](
    plan: ExecutionPlan[J],
    size: Size,
    init_image: Image.Image | None = None,
    control_images: ControlImages | None = None,
) -> ExecutionPlan[J]:
    """Return `plan` with the ControlNets and control images for an output of `size`.

    A control without a control image derives one from `init_image`.
    """
    job = plan.job
    inputs = dict(plan.inputs)
    requirements = dict(plan.requirements)
    images = control_images or read_control_images(job)
    for index, (control, image) in enumerate(zip(job.control or (), images, strict=True)):
        if not (control.weight and plan.models):
            continue
        if not image and control.kind not in PREPROCESSED_KINDS:
            raise InputError(
                f"give the image for {Path(control.file).name} with --control-image, or have kgen "
                "make it: put depth= or edges= before the name"
            )
        if not (image or init_image or job.produces_video):
            raise InputError(
                f"there is no complete image to take the {control.kind} from; give one with "
                "--control-image"
            )
        model = plan.models["model"].model
        requirements[f"control {index}"] = AuxiliaryModelRequirement(
            _get_controlnet_source(control, model), _OFFLINE_HINT
        )
        has_depth_map = control.kind == "depth" and image is not None and image.mode == "L"
        if has_depth_map:
            inputs[f"control {index} is depth map"] = True
        is_preprocessed = has_depth_map or (image and control.file)
        if control.kind == "depth" and (not is_preprocessed or job.produces_video):
            requirements.setdefault(
                "depth", AuxiliaryModelRequirement(DEPTH_MODELS[model.depth], _OFFLINE_HINT)
            )
        if source_image := image or init_image:
            inputs[f"control {index}"] = resize_and_center_crop(flatten_alpha(source_image), size)
    return replace(plan, inputs=inputs, requirements=requirements)


def build_control_inputs(
    plan: ExecutionPlan[Any], loaded_models: LoadedModels, has_camera_motion: bool = False
) -> "tuple[ControlInput, ...]":
    """Return the job's ControlNet inputs.

    With `has_camera_motion`, a control image applies only until a previous frame is available.
    """
    from kgen.generate.control import ControlInput
    from kgen.models.auxiliary.depth import DepthModel
    from kgen.models.families.controlnet import create_controlnet

    job = plan.job
    control_inputs = []
    depth_path = loaded_models.auxiliary_paths.get("depth")
    for index, (kind, file, weight) in enumerate(job.control or ()):
        role = f"control {index}"
        if path := loaded_models.auxiliary_paths.get(role):
            model = loaded_models.models["model"]
            name = Path(file).name or model.model.controls[kind]
            controlnet = create_controlnet(
                path, name, kind, unet=model.denoiser_component, unet_config=model.denoiser_config
            )
            image = plan.inputs.get(role)
            is_preprocessed = (
                bool(file and job.control_image) or f"{role} is depth map" in plan.inputs
            )
            follows_frames = kind in PREPROCESSED_KINDS and (has_camera_motion or image is None)
            depth_model = (
                DepthModel(depth_path, loaded_models.model_manager)
                if depth_path and kind == "depth"
                else None
            )
            control_inputs.append(
                ControlInput(
                    controlnet,
                    kind,
                    weight,
                    image=image,
                    is_preprocessed=is_preprocessed,
                    updates_per_frame=follows_frames,
                    estimate_depth=depth_model,
                )
            )
    return tuple(control_inputs)
