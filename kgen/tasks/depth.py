"""depth: write the 16-bit disparity map of an image, or of each frame of a video."""

from dataclasses import replace
from typing import Annotated, Literal

from PIL import Image

from kgen.core.types import Size, normalize_name, parse_path
from kgen.errors import error_location
from kgen.media.depth_maps import MAX_LEVEL
from kgen.media.images import flatten_alpha
from kgen.models.catalog import DEPTH_MODELS, MODELS, ModelSource
from kgen.models.checkpoints.checkpoint import find_model, find_source
from kgen.recipes.annotations import AuxiliaryModelName
from kgen.recipes.config import load_config
from kgen.tasks.analysis import AnalysisJob, build_analysis_plan
from kgen.tasks.base import AuxiliaryModelRequirement, ExecutionPlan, LoadedModels, PlanOptions
from kgen.tasks.events import EventCallback, ImageGenerated
from kgen.tasks.video_input import OutputFrame, ResumableFrameReader, VideoInputTask

# A larger image is estimated at this size, which exceeds every model's resolution.
MAX_ESTIMATION_PIXELS = 2048 * 2048
_OFFLINE_HINT = "to work offline, give a local depth model, or -m mini for landscapes"


class DepthJob(AnalysisJob):
    task: Literal["depth"] = "depth"
    model: Annotated[str | None, AuxiliaryModelName] = None

    @property
    def default_model(self) -> str:
        return "midas"


def _is_diffusion_model(raw_value: str) -> bool:
    path, name = parse_path(raw_value), normalize_name(raw_value)
    return (
        name in MODELS
        or name in load_config().models
        or path.suffix in (".safetensors", ".gguf", ".ckpt")
        or (path / "model_index.json").is_file()
    )


@error_location("model")
def _resolve_depth_model(raw_value: str) -> tuple[str, ModelSource]:
    """Return the depth model's name and source. A diffusion model selects the one that it uses."""
    if _is_diffusion_model(raw_value):
        raw_value = find_model(raw_value).depth
    source, name = find_source(raw_value, DEPTH_MODELS, "depth model"), normalize_name(raw_value)
    return name if name in DEPTH_MODELS else str(source.location), source


class DepthTask(VideoInputTask[DepthJob]):
    job_class = DepthJob

    def create_plan(
        self, job: DepthJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[DepthJob]:
        name, source = _resolve_depth_model(job.model_name)
        plan = build_analysis_plan(job.model_copy(update={"model": name}), options, on_event)
        requirement = AuxiliaryModelRequirement(source, _OFFLINE_HINT)
        return replace(plan, requirements={"depth": requirement})

    def execute_plan(
        self, plan: ExecutionPlan[DepthJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        from kgen.generate.image_ops import pil_to_tensor
        from kgen.models.auxiliary.control_preprocessors import create_depth_control_image
        from kgen.models.auxiliary.depth import DepthModel

        model_manager = loaded_models.model_manager
        estimate_depth = DepthModel(loaded_models.auxiliary_paths["depth"], model_manager)

        def create_depth_map(image: Image.Image) -> Image.Image:
            size = Size(*image.size)
            reduced_size = size.scale_by(min(1, MAX_ESTIMATION_PIXELS / size.pixels) ** 0.5)
            pixels = pil_to_tensor(flatten_alpha(image).resize(reduced_size), model_manager.device)
            disparity = create_depth_control_image(estimate_depth(pixels))[0, 0]
            levels = Image.fromarray((disparity * MAX_LEVEL + 0.5).cpu().numpy())
            return levels.resize(size, Image.Resampling.BILINEAR).convert("I").convert("I;16")

        if plan.job.image:
            on_event(ImageGenerated(0, create_depth_map(plan.inputs["image"])))
            return
        reader = ResumableFrameReader(plan)
        depth_maps = map(create_depth_map, reader.read_frames(reader.start_index))
        reader.emit_frames(map(OutputFrame, depth_maps), on_event)


TASK = DepthTask()
