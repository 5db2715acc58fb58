"""The base classes of jobs. A model-dependent value is None until the task plans the job.

Field names are public keys, and are stored in metadata and identity digests.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from kgen.errors import InputError
from kgen.recipes.annotations import (
    AuxiliaryModelName,
    ControlName,
    EmbeddingName,
    InputFile,
    LoraName,
    ModelName,
)
from kgen.recipes.config import ClipSkip, Spacing, get_setting
from kgen.recipes.controls import Controls
from kgen.recipes.fields import (
    MAX_GUIDANCE_SCALE,
    Aspect,
    Count,
    FrozenModel,
    Offset,
    Seed,
    SizeField,
    Steps,
    Text,
    UnitInterval,
)
from kgen.recipes.importers.sampler_aliases import SamplerName
from kgen.recipes.loras import Loras, ensure_sequence
from kgen.recipes.pipeline_arguments import PipelineArguments
from kgen.recipes.prompts.embeddings import Embeddings
from kgen.recipes.prompts.styles import StyleName
from kgen.recipes.references import ReferenceFile, ReferenceMode, References

MAX_SHIFT = 100

Paths = Annotated[tuple[Path, ...], BeforeValidator(ensure_sequence)]


class Job(FrozenModel):
    """A task narrows `task` to its own names, and removes a key by giving it the type `None`."""

    task: str
    model: Annotated[str | None, ModelName] = None
    seed: Seed | None = None

    @classmethod
    def has_field(cls, key: str) -> bool:
        field = cls.model_fields.get(key)
        return field is not None and field.annotation is not type(None)

    @classmethod
    def accepts_flag(cls, flag: str, row_keys: Collection[str]) -> bool:
        """Return whether a batch's `flag` applies to a row with `row_keys`."""
        return cls.has_field(flag)

    @property
    def produces_video(self) -> bool:
        return False

    @property
    def requires_alpha(self) -> bool:
        """Whether the result is useless in a format without transparency."""
        return False

    @property
    def title(self) -> str:
        """The text from which default file names are derived."""
        return self.task

    @property
    def model_name(self) -> str:
        return self.model or get_setting("model") or self.default_model

    @property
    def default_model(self) -> str:
        return "sdxl"

    def with_single_seed(self, seed: int) -> Self:
        """Return the job that generates only the image with this `seed`."""
        values = {"seed": seed, "count": 1}
        return self.model_copy(update={key: values[key] for key in filter(self.has_field, values)})


class DiffusionJob(Job):
    """A job for a diffusion model."""

    vae: Annotated[str | None, AuxiliaryModelName] = None
    lora: Annotated[Loras | None, LoraName] = None
    embedding: Annotated[Embeddings | None, EmbeddingName] = None
    control: Annotated[Controls | None, ControlName] = None
    control_image: Annotated[Paths | None, InputFile] = None
    reference: Annotated[References | None, ReferenceFile] = None
    reference_mode: ReferenceMode | None = None
    ip_adapter: Annotated[str | None, AuxiliaryModelName] = None
    size: SizeField | None = None
    aspect: Aspect | None = None
    style: StyleName | None = None
    negative: Text | None = None
    steps: Steps | None = None
    sampler: SamplerName | None = None
    spacing: Spacing | None = None
    shift: Annotated[float, Field(gt=0, le=MAX_SHIFT)] | None = None
    clip_skip: ClipSkip | None = None
    pipeline_arg: PipelineArguments | None = None
    translate: bool | None = None
    literal: bool | None = None
    fast: bool | None = None
    exact: bool | None = None

    @model_validator(mode="after")
    def _check_fast_or_exact(self) -> Self:
        if self.fast and self.exact:
            raise InputError("give fast or exact, not both")
        return self

    @model_validator(mode="after")
    def _check_size_or_aspect(self) -> Self:
        if self.size and self.aspect:
            raise InputError("give a size or an aspect, not both")
        return self

    @model_validator(mode="after")
    def _check_control_images(self) -> Self:
        if self.control_image and not self.control:
            raise InputError("--control-image needs a control; add --control depth or edges")
        if self.control_image and len(self.control_image) not in (1, len(self.control or ())):
            raise InputError("give one --control-image for all the controls, or one for each")
        return self


class PromptJob(DiffusionJob):
    """A job with one prompt for the whole image or video."""

    prompt: Text
    guidance: Annotated[float, Field(ge=0, le=MAX_GUIDANCE_SCALE)] | None = None

    @property
    def title(self) -> str:
        return self.prompt


class ImageJob(PromptJob):
    count: Count = 1
    refiner: Annotated[str | None, ModelName] = None
    refiner_from: Annotated[float, Field(gt=0, lt=1)] | None = None
    original_size: SizeField | None = None
    crop: Offset | None = None
    target_size: SizeField | None = None
    aesthetic_score: Annotated[float, Field(ge=0, le=10)] | None = None

    @model_validator(mode="after")
    def _check_refiner(self) -> Self:
        if self.refiner_from and not self.refiner:
            raise InputError("--refiner-from needs a refiner; add --refiner sdxl-refiner")
        return self


class ImageToImageJob(ImageJob):
    """A job that adds noise to an input image. The path `-` is standard input."""

    image: Annotated[Path, InputFile]
    strength: UnitInterval | None = None
