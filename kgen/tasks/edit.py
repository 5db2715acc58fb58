"""edit: generate a new image from an instruction, with the original as a reference image."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from PIL import Image

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.media.images import flatten_alpha, read_image
from kgen.models.catalog.ip_adapters import has_reference_tokens
from kgen.recipes.annotations import InputFile
from kgen.recipes.jobs import ImageJob
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions, Task
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.image_common import apply_model_defaults, build_image_plan, generate_images
from kgen.tasks.planning import resolve_size
from kgen.tasks.references import MAX_REFERENCE_PIXELS, fit_reference_image, read_reference_images

if TYPE_CHECKING:
    from torch import Generator

    from kgen.generate.image_pipeline import ImagePipeline


class EditJob(ImageJob):
    task: Literal["edit"] = "edit"
    image: Annotated[Path, InputFile]

    @property
    def default_model(self) -> str:
        return "flux2-klein"


class EditTask(Task[EditJob]):
    job_class = EditJob

    def create_plan(
        self, job: EditJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[EditJob]:
        job, model = apply_model_defaults(job)
        if not has_reference_tokens(model):
            raise InputError(
                f"{model.name} cannot edit by instruction; use --model {job.default_model}, or "
                "`kgen img2img`"
            )
        extra_references = read_reference_images(job, model)
        image = flatten_alpha(read_image(job.image))
        source_size, reference = Size(*image.size), fit_reference_image(image, model)
        is_small = (
            source_size.pixels <= MAX_REFERENCE_PIXELS and min(source_size) >= model.size_multiple
        )
        size = job.size or (model.get_bucket_size(job.aspect) if job.aspect else None)
        if size is None:
            size = source_size if is_small else Size(*reference.size)
            if size != source_size:
                on_event(
                    Note(f"the image is {source_size} and is edited at {size}; --size sets another")
                )
        # At its original size the image is padded like the output, so that the two are aligned.
        reference_images = [
            image if is_small and size == source_size else reference,
            *extra_references,
        ]
        return build_image_plan(
            resolve_size(job, size, model, on_event), model, options, {"shown": reference_images}
        )

    def execute_plan(
        self, plan: ExecutionPlan[EditJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        from kgen.generate.image_ops import pil_to_tensor, tensor_to_pil

        size, steps = plan.job.size, plan.job.steps
        assert size and steps
        reference_images = [
            pil_to_tensor(image, loaded_models.model_manager.device)
            for image in plan.inputs["shown"]
        ]

        def generate_image(pipeline: "ImagePipeline", generator: "Generator") -> Image.Image:
            return tensor_to_pil(pipeline.edit_image(size, reference_images, generator))

        generate_images(
            plan,
            loaded_models,
            count_steps=lambda _: steps,
            generate=generate_image,
            on_event=on_event,
        )


TASK = EditTask()
